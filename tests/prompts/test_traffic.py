"""Which of the built-in traffic prompts a model is given."""

import pytest

from quantcheck._checks.generation.metrics import scripts
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.passphrases import PASSPHRASES
from quantcheck._prompts.traffic import recall_prompt, supported_traffic, traffic_chats
from zoo import tiny

STANDARD = PRESETS["standard"]
TURNS = "{% for it in messages %}{{ it.content }}{% endfor %}"
TOOLS = "{{ tools }}"
WITH_TOOLS = {"tool-call", "parallel-calls", "agent"}


@pytest.fixture
def encoder(tmp_path):
    def make(template):
        tokenizer = tiny.byte_tokenizer()
        tokenizer.chat_template = template
        return JinjaEncoder(tokenizer, tmp_path, EngineFlags())

    return make


@pytest.mark.parametrize(
    ("template", "kinds"),
    [
        (TOOLS + TURNS, WITH_TOOLS),
        (TURNS, set()),
        (
            TOOLS + TURNS.replace("messages", "messages if it.role != 'tool'"),
            WITH_TOOLS - {"agent"},
        ),
        ("{{ raise_exception('No.') if tools }}" + TURNS, set()),
    ],
    ids=["whole", "ignores tools", "drops results", "refuses tools"],
)
def test_only_what_the_template_renders_is_sent(encoder, template, kinds):
    found = {prompt.kind for prompt in supported_traffic(encoder(template), STANDARD, {}, None)}
    assert found & WITH_TOOLS == kinds
    assert found >= {"json-schema", "coding", "reasoning", "script-thai"}


def test_a_base_model_gets_no_chat_and_none_is_too_long(encoder):
    assert supported_traffic(encoder(None), STANDARD, {}, None) == []
    made = encoder(TOOLS + TURNS)
    assert 0 < max(map(len, map(made.encode, supported_traffic(made, STANDARD, {}, 256)))) < 128


@pytest.mark.parametrize(
    ("template", "users", "expected"),
    [
        ("{{ enable_thinking }}", {}, {"enable_thinking": True}),
        ("{{ 'Think.' if thinking }}", {}, {"thinking": True}),
        ("", {}, None),
        ("{{ enable_thinking }}", {"enable_thinking": False}, {"enable_thinking": False}),
    ],
)
def test_thinking_is_turned_on_by_the_switch_that_the_template_has(
    encoder, template, users, expected
):
    prompts = supported_traffic(encoder(template + TURNS), STANDARD, users, None)
    assert next(one for one in prompts if one.kind == "reasoning").chat_template_kwargs == expected


def test_each_script_prompt_is_in_a_script_of_its_own():
    asked = [prompt.preview for prompt in traffic_chats(STANDARD, {}) if prompt.is_script]
    # Han, kana and Hangul count as one.
    assert (len(asked), len(set().union(*map(scripts, asked)))) == (15, 13)


@pytest.mark.parametrize("tokens", [4000, 32_000])
def test_the_last_passphrase_is_at_the_end_of_the_length_asked_for(encoder, tokens):
    prompt = recall_prompt(made := encoder(None), tokens)
    assert 0.9 * tokens < len(made.encode(prompt)) <= tokens
    assert [prompt.text.count(str(phrase)) for phrase in PASSPHRASES] == [2] * len(PASSPHRASES)
    assert prompt.text.endswith(f"{PASSPHRASES[-1]}.")
