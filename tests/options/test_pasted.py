"""A pasted command is read as the shell and vLLM would read it, or refused by name."""

import shlex
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck import QuantcheckError
from quantcheck._options.flags import EngineFlags
from quantcheck._options.shell import split_pasted

SECRET = "zq7Wm2xKp9Lr"
EIGHT_RANKS = [
    "vllm serve org/model -tp 8 --enforce-eager",
    ["vllm serve org/model -tp 8 --enforce-eager"],
    ["vllm serve org/model", "-tp", "8", "--enforce-eager"],
    ["-tp 8", "--enforce-eager"],
    ["--tensor-parallel-size=8 --enforce-eager"],
    ["-tp", 8, " --enforce-eager"],
    "$ /opt/venv/bin/vllm serve 'my models/a' -tp=8 --enforce-eager",
    "vllm serve q4 -tp 8 --enforce-eager",
    "vllm serve -tp 8 org/model --enforce-eager",
    "uv run vllm serve --model org/model --enforce-eager -tp 8",
    "python3 -u -m vllm.entrypoints.openai.api_server --model org/model -tp 8 --enforce-eager",
    "# Production.\r\nvllm serve org/model \\\r\n  -tp 8 \\  \r\n  --enforce-eager # -tp 2\r\n",
    "vllm serve org/model \\ # The small one.\n  -tp 8 \\ --enforce-eager \\",
    "-tp 8\n# -tp 2\n--enforce-eager\n",
    "nohup vllm serve org/model --enforce-eager -tp 8 > 'my log' 2>&1 &",
    "exec vllm serve org/model --enforce-eager -tp 8 >log 2>&1 | tee -a serve.log",
    'vllm serve "$MODEL" -tp ${RANKS} $MORE',
    "vllm serve org/model -tp ${UNSET:-8} --enforce-eager;",
]
REFUSED = [
    ("vllm serve x \u2014tensor-parallel-size 8", "typographic dash .U.2014 em dash"),
    (["--served-model-name", "x", "\u2013tp", "8"], "typographic dash"),
    ("--tensor\u2011parallel\u2011size 8", "typographic dash"),
    ("\u2212tp 8", "typographic dash"),
    ("--hf-overrides \u2018{\u201ca\u201d:1}\u2019", "typographic quote"),
    (["-tp\xa08"], "no-break space"),
    ("vllm\xa0serve x -tp 8", "no-break space"),
    (["--served-model-name", "x\xa0-tp\xa08"], "no-break space"),
    ("-tp 8\u200b", "zero width space"),
    ("-tp8", "Write -tp 8"),
    ("-qfp8", "Write -q fp8"),
    ("--tp 8", "Write -tp"),
    ("-tensor-parallel-size 8", "needs two dashes"),
    ("tensor-parallel-size=8", "Write --tensor-parallel-size"),
    ("tensor_parallel_size=8", "Write --tensor-parallel-size"),
    ("TP=8", "Write --tensor-parallel-size"),
    ("enforce-eager", "Write --enforce-eager"),
    ("ranks=8", "no command follows"),
    ("--served-model-name x tensor-parallel-size 8", "Write --tensor-parallel-size"),
    ("vllm serve x tensor-parallel-size 8", "only one model"),
    ("vllm serve x --enforce-eager false", "--enforce-eager takes no value"),
    ("--enforce-eager=false", "--enforce-eager takes no value"),
    ("--max-num-seqs --enforce-eager", "--max-num-seqs needs a value"),
    (f"--port 80 {SECRET}", "--port takes one value"),
    (f"--port 80 -{SECRET}", "none of vLLM's short flags"),
    (f"sudo docker run -e HF_TOKEN={SECRET} vllm/vllm-openai -tp 8", "`docker` would run"),
    (f"srun env HF_TOKEN={SECRET} vllm serve x", "must start with `vllm serve`"),
    ("cd models && vllm serve x -tp 8", "more than one command"),
    ("vllm serve x; vllm serve y -tp 8", "more than one command"),
    ("vllm serve x | tee log -tp 8", "follow a `|`"),
    ("vllm serve <model> -tp 8", "<placeholder>"),
    ('["-tp", "8"]', "must start with `vllm serve`"),
    ("vllm serve 'x -tp 8'", "must start with `vllm serve`"),
    ("python -m sglang.launch_server --tp 8", "must start with `vllm serve`"),
    ("tp8", "Write --tensor-parallel-size"),
    ("--served-model-name x tp=8", "Write --tensor-parallel-size"),
    ("--dtype.name half", "no dotted key"),
    ("--no-port 80", "vLLM has no --no-port"),
    ("-tp $UNSET", r"\$UNSET is empty or not exported"),
    ("-tp $(nvidia-smi -L | wc -l)", "runs no command"),
    ('-tp "`nproc`"', "runs no command"),
    (f"--api-key '{SECRET}", "no closing quotation"),
]


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name, value in {"MODEL": "my models/a", "RANKS": "8", "MORE": " --enforce-eager"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize("pasted", EIGHT_RANKS)
def test_each_way_of_pasting_gives_the_same_flags(pasted):
    plain = EngineFlags(tensor_parallel_size=8, extra=("--enforce-eager",))
    assert EngineFlags().followed_by(pasted) == plain


@pytest.mark.parametrize(("pasted", "cause"), REFUSED)
def test_what_cannot_be_read_is_refused_by_its_cause_and_no_value(pasted, cause):
    with pytest.raises(QuantcheckError, match=cause) as refused:
        EngineFlags().followed_by(pasted)
    assert SECRET not in str(refused.value)


@pytest.mark.parametrize(
    "pasted",
    [
        "VLLM_USE_DEEP_GEMM=0 CUDA_VISIBLE_DEVICES=2,3 vllm serve x",
        "export VLLM_USE_DEEP_GEMM=0 && env CUDA_VISIBLE_DEVICES=2,3 vllm serve x",
        "export VLLM_USE_DEEP_GEMM=0\nexport CUDA_VISIBLE_DEVICES='2,3'\nvllm serve x",
        ["VLLM_USE_DEEP_GEMM=0", "CUDA_VISIBLE_DEVICES=2,3"],
    ],
)
def test_variables_are_kept_and_the_reference_inherits_only_placement(pasted):
    flags = EngineFlags().followed_by(pasted)
    assert dict(flags.environment) == {"VLLM_USE_DEEP_GEMM": "0", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert dict(flags.for_reference().environment) == {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert flags.cache_key == ["VLLM_USE_DEEP_GEMM=0"]


def test_the_flags_that_a_report_shows_can_be_pasted_again():
    flags = EngineFlags().followed_by(f"HF_TOKEN={SECRET} VLLM_MLA_DISABLE=1 vllm serve x -tp 2")
    assert EngineFlags().followed_by(flags.shown()).shown() == flags.shown()


def test_a_value_keeps_what_would_mean_something_outside_it():
    template = "{{ '\u201c' }} vllm serve $X | # {% endif %}"
    for argv in (
        ["--chat-template", template],
        ['--hf-overrides={"a": "b\xa0c"}'],
        ["--tokenizer", "mod\xe8les/a\u2013b c"],
    ):
        assert list(EngineFlags().followed_by(argv).extra) == argv
        assert list(EngineFlags().followed_by(shlex.join(argv)).extra) == argv


@pytest.mark.parametrize("line", [f"api-key: [{SECRET}", f"api-key: {SECRET}: a", f"a: *{SECRET}"])
def test_a_syntax_error_in_vllms_config_gives_its_line_and_not_its_text(tmp_path, line):
    (tmp_path / "serve.yaml").write_text(f"port: 80\n{line}")
    with pytest.raises(QuantcheckError, match="is not YAML at line 2") as refused:
        EngineFlags().followed_by(["--config", tmp_path / "serve.yaml"])
    assert SECRET not in str(refused.value)


_PIECES = (
    "a",
    "2",
    "=",
    " ",
    "'b $RANKS #|'",
    '"c $RANKS \\" \\d"',
    "\\ e",
    "${RANKS}",
    "f#",
    "''",
)


@given(st.lists(st.sampled_from(_PIECES), max_size=8).map("".join))
def test_words_are_split_as_the_shell_splits_them(line):
    script = f"RANKS=8; printf '%s\\n' first {line}"
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    assert split_pasted(f"RANKS=8 first {line}")[1:] == printed.stdout.splitlines()


@given(st.text("-tpO8 =.'\"\\$#|&;<>{}\n~`a_", max_size=14))
def test_any_line_is_read_or_refused(line):
    with suppress(QuantcheckError):
        flags = EngineFlags().followed_by(line)
        assert EngineFlags().followed_by(flags.argv()).argv() == flags.argv()
