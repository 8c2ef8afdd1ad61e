"""Each fix that is an edit to the files is made as its text says, and must then give a pass."""

import json
import re

import pytest

from zoo.command import finding
from zoo.editing import Copy
from zoo.lint_cases import CASES

pytestmark = pytest.mark.integration
# These need the quantizer.
NOT_AN_EDIT = re.compile(
    r"Quantize|Export|Calibrate|Save it compressed|.*(export|quantize) again\.$"
)
EDITS = {}


def reading(pattern):
    return lambda edit: EDITS.setdefault(pattern, edit)


def modules(found):
    return found["evidence"].get("modules") or [found["location"]["module"]]


def in_config(copy, change):
    def walk(value):
        if isinstance(value, dict | list):
            change(value)
            for item in list(value.values() if isinstance(value, dict) else value):
                walk(item)

    walk(copy.config)


@reading(r'Set "(\w+)": (.+?) in (\w+\.json)')
def _set(copy, good, found, key, value, file):
    copy.file(file)[key] = json.loads(value)


@reading(r'Delete "(\w+)" from .*config\.json')
def _delete_key(copy, good, found, key):
    in_config(copy, lambda node: isinstance(node, dict) and node.pop(key, None))


@reading(r'Replace the target "(.+)" with "(.+)"')
def _replace(copy, good, found, old, new):
    for group in copy.quantization["config_groups"].values():
        group["targets"] = [new if target == old else target for target in group["targets"]]


@reading(r'Add to "(\w+)" in config\.json: (.+)')
def _add(copy, good, found, key, entries):
    copy.quantization[key] += json.loads(entries)


@reading(r'Remove it from "(\w+)"')
def _remove(copy, good, found, key):
    copy.quantization[key] = [name for name in copy.quantization[key] if name not in modules(found)]


@reading(r'Remove or narrow "(.+)"')
def _remove_entry(copy, good, found, entry):
    in_config(copy, lambda node: isinstance(node, list) and entry in node and node.remove(entry))


@reading(r'Copy it into config\.json as "(\w+)", with "(\w+)": "(\w+)"')
def _move_config(copy, good, found, key, name, value):
    copy.config[key] = copy.files["quantize_config.json"] | {name: value}


@reading(r'Restore "(\w+)" in config\.json')
def _restore(copy, good, found, key):
    copy.config[key] = good.config[key]


@reading(r"Restore in config\.json: (.+?)\.(?: A (.+)|$)")
def _restore_values(copy, good, found, settings, shadow):
    for parent, key, value in re.findall(r"(\w+)\.(\w+) = ([^,]+)", settings):
        copy.config[parent][key] = json.loads(value)
        if json.loads(value) is None:
            del copy.config[parent][key]
    if shadow:
        del copy.config[re.match(r'"(\w+)"', shadow)[1]]


@reading(r"Correct that (?:setting|entry) in config\.json|Restore the (?:sizes|config that)")
def _correct(copy, good, found):
    copy.files["config.json"] = good.config


@reading(r"Copy (the tokenizer files and the chat template|generation_config\.json) from the ref")
def _copy_files(copy, good, found, what):
    patterns = [what] if what.endswith(".json") else ["tokenizer*", "chat_template*"]
    for path in (path for pattern in patterns for path in good.source.glob(pattern)):
        copy.texts[path.name] = path.read_text("utf-8")


@reading(r"Copy it from the reference")
def _copy_tensor(copy, good, found):
    for name in (f"{module}.weight" for module in modules(found)):
        copy.tensors[name] = good.tensors[name]


@reading(r"Delete it from the shard")
def _delete_tensors(copy, good, found):
    named = found["evidence"]["tensor"]
    is_leaf = named.rpartition(".")[2] in found["message"]
    for module in modules(found):
        own = [name for name in copy.tensors if name.startswith(f"{module}.")]
        for name in [named] if is_leaf else own:
            del copy.tensors[name]


@reading(r"Write the shards and \S+ again")
def _write_again(copy, good, found):
    assert not copy.second_shard


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.code}: {case.what}")
def test_the_fix_gives_a_pass(lint, tiny_model, tiny_quantized, tmp_path, case):
    faulty, twin = case.build(tiny_quantized.get(case.base) or tiny_model(case.base), tmp_path)
    keywords = case.flags | {"reference": twin if case.is_drift else None}
    found = finding(lint(faulty, **keywords), case.code)
    matches = [(edit, re.match(pattern, found["fix"])) for pattern, edit in EDITS.items()]
    matches = [(edit, match.groups()) for edit, match in matches if match]
    if flag := re.fullmatch(r"Use --([\w-]+) (\d+)\.", found["fix"]):
        keywords[flag[1].replace("-", "_")] = int(flag[2])
    elif not matches:
        assert NOT_AN_EDIT.match(found["fix"]), f"no test makes this edit: {found['fix']}"
        return
    copy = Copy(faulty)
    for edit, words in matches:
        edit(copy, Copy(twin), found, *words)
    report = lint(copy.save(tmp_path / "fixed"), **keywords)
    left = [other for other in report["findings"] if other["code"] == case.code]
    assert report["exit_code"] == 0, report["stdout"]
    # With one rank, the note on other sizes stays.
    assert not left or flag, report["stdout"]
