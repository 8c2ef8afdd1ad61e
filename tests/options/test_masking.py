"""A flag's value is shown only if it is known to be harmless."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._options.flags import EngineFlags
from quantcheck._options.masking import masked_url

SECRET = "zq7Wm2xKp9Lr"
HOLDING_A_SECRET = [
    f"--api-key first {SECRET}",
    f"--hf-token={SECRET}",
    f"""--model-loader-extra-config '{{"s3_secret": "{SECRET}"}}'""",
    f"--model-loader-extra-config.endpoint {SECRET}",
    f"""--kv-transfer-config '{{"kv_connector_extra_config": {{"name": ["{SECRET}"]}}}}'""",
    f"--kv-transfer-config.kv_connector_extra_config.device={SECRET}",
    f"""--additional-config '{{"users": {{"{SECRET}": true}}}}'""",
    f"""--additional-config '{{"broken": "{SECRET}"'""",
    f"""--hf-overrides '{{"text_config": {{"login": "{SECRET}"}}}}'""",
    f"""--speculative-config '{{"model": "s3://me:{SECRET}@bucket/draft"}}'""",
    f"""--media-io-kwargs '{{"image": {{"headers": ["Bearer {SECRET}"]}}}}'""",
    f"--otlp-traces-endpoint https://traces.example/{SECRET}/v1",
    f"--chat-template 'https://files.example/chat.jinja?sig={SECRET}'",
    f"--lora-modules a=https://me:{SECRET}@files.example/a",
    f"""--lora-modules '{{"name": "a", "path": "me:{SECRET}@files.example/a"}}'""",
    f"--served-model-name a HF_TOKEN={SECRET}",
    f"--flag-of-a-later-release {SECRET}",
]
HARMLESS = [
    "--port 8000 --host 0.0.0.0 --max-num-batched-tokens 8k --no-enable-prefix-caching",
    "--tokenizer '/data/my models/run=3' --revision refs/pr/2 --tool-call-parser hermes",
    """--speculative-config '{"method":"mtp","num_speculative_tokens":2}'""",
    """--hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}'""",
    "--compilation-config.cudagraph_mode FULL --limit-mm-per-prompt.image=2",
    """--default-chat-template-kwargs '{"enable_thinking": false}' --lora-modules a=out/a""",
]


def extra(line):
    return EngineFlags(extra=tuple(shlex.split(line)))


@pytest.mark.parametrize("line", HOLDING_A_SECRET)
def test_a_secret_is_neither_shown_nor_quoted_from_a_log(line):
    flags = extra(line)
    assert SECRET not in f"{flags.shown()} {flags!r}"
    assert flags.shown()[0].partition("=")[0] == flags.extra[0].partition("=")[0]
    for log in (f"non-default args: {flags.extra}", f"ValueError: {SECRET!r} is refused"):
        assert SECRET not in flags.scrubbed(log)


@pytest.mark.parametrize("line", HARMLESS)
def test_what_is_known_to_be_harmless_is_kept(line):
    assert extra(line).shown() == shlex.split(line)
    assert extra(line).scrubbed(line) == line


def test_a_connector_keeps_its_name_and_loses_its_options():
    config = {"kv_connector": "Nixl", "kv_port": 7, "kv_connector_extra_config": {"pin": 123456}}
    shown = extra(f"--kv-transfer-config '{json.dumps(config)}'").shown()
    assert json.loads(shown[1]) == config | {"kv_port": "***", "kv_connector_extra_config": "***"}


def test_only_switches_and_choices_of_the_engine_are_shown_of_the_environment():
    kept = {"CUDA_VISIBLE_DEVICES": "0,1", "VLLM_USE_DEEP_GEMM": "0", "VLLM_LOGGING_LEVEL": "DEBUG"}
    masked = {"HF_TOKEN": SECRET, "VLLM_API_KEY": "1234", "OURS": "1", "VLLM_NEW": SECRET}
    assert EngineFlags(environment=tuple((kept | masked).items())).shown() == [
        *(f"{name}={value}" for name, value in kept.items()),
        *(f"{name}=***" for name in masked),
    ]


def test_a_log_loses_a_secret_that_was_cut_short_and_keeps_other_words(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_fromtheshell")
    flags = extra(f"--api-key test {SECRET}")
    log = f"org/test-model, key 'test', input_value='{SECRET[:7]}...{SECRET[-6:]}' hf_fromtheshell"
    scrubbed = flags.scrubbed(log)
    assert scrubbed.startswith("org/test-model, key '***'")
    assert not any(part in scrubbed for part in (SECRET[:7], SECRET[-6:], "fromtheshell"))


@given(st.text("abcXYZ019/@:?#%&=+", max_size=6))
def test_a_url_loses_its_login_and_query_whatever_they_hold(odd):
    assert SECRET not in masked_url(f"Can't reach https://me:{SECRET}{odd}{SECRET}@host/v1.")
    assert SECRET not in masked_url(f"https://host/v1?key={SECRET}{odd}{SECRET}")
    assert masked_url("http://127.0.0.1:8000/a/v1") == "http://127.0.0.1:8000/a/v1"
