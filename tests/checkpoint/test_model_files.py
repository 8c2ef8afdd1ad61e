"""Which of a folder's files are the model's."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.hashes import Hashes, settings_hashes
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.model_files import settings_files, tokenizer_code_files
from quantcheck._checkpoint.weightless import OWN_FILES, write_weightless
from tests.recording.test_record import MODEL

THE_MODELS = (
    *("additional_chat_templates/rag.jinja", "chat_template.json", "tekken.json", "params.json"),
    *("tokenizer.model.v3", "video_preprocessor_config.json", "hf_quant_config.json"),
)
THE_OWNERS = (
    *("token.txt", "token_counts.csv", "tokens.json", "api_tokens.json", "vocab_notes.md"),
    *("wandb_config.json", "train.py", "reward.model", "chat_template.jinja.bak", "README.md"),
)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_caches_key_and_a_recording_hold_the_models_files_and_no_others(tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    write(folder, dict.fromkeys((*THE_MODELS, *THE_OWNERS), "{}"))
    checkpoint, expected = read_checkpoint(locate(str(folder))), names(MODEL) | {*THE_MODELS}
    assert Hashes(None).by_name(checkpoint, lambda _: None).keys() == expected
    assert settings_hashes(folder).keys() == expected - {"model.safetensors"}
    write_weightless(checkpoint, tmp_path / "weightless")
    assert names(tmp_path / "weightless") - {*OWN_FILES} == expected - {"model.safetensors"}


def test_code_counts_only_if_a_config_leads_to_it(tmp_path):
    models = {"AutoConfig": "configuration.Config", "AutoModel": "org/other--train.Model"}
    tokenizers = {"AutoTokenizer": ["tokenization.Tokenizer", None]}
    code = {
        "configuration.py": "from .layers.attention import Attention",
        "layers/attention.py": "from .. import (\n    rope,\n)\nfrom ...outside import x",
        "rope.py": "",
        "tokenization.py": "from .rope import x\nFILES = {'vocab_file': 'words.model'}",
        "words.model": "",
    }
    configs = {
        "config.json": json.dumps({"auto_map": models}),
        "tokenizer_config.json": json.dumps({"auto_map": tokenizers}),
    }
    write(folder := tmp_path / "model", code | configs | {"train.py": "", "../outside.py": ""})
    assert settings_files(folder) == {folder / name for name in code | configs}
    assert tokenizer_code_files(folder) == {"tokenization.py", "words.model"}


@pytest.mark.parametrize("auto_map", [7, "../outside.A", {"AutoConfig": "/outside.A"}, [[None]]])
def test_an_odd_auto_map_names_nothing(tmp_path, auto_map):
    files = {"config.json": json.dumps({"auto_map": auto_map}), "tokenizer_config.json": "{"}
    write(folder := tmp_path / "model", files | {"../outside.py": ""})
    assert settings_files(folder) == {folder / name for name in files}


PIECES = ("from ", ".", "..", "outside", "own", " import ", "(", ")", "/", "'", ".py", "\n")


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_no_source_leads_out_of_the_folder(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("code") / "model"
    config = json.dumps({"auto_map": {"AutoTokenizer": "own.Tokenizer"}})
    write(folder, {"config.json": config, "own.py": f"from .{source}", "../outside.py": ""})
    assert settings_files(folder) == {folder / "config.json", folder / "own.py"}
