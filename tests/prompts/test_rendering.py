"""Chats are rendered as vLLM renders them, with or without a Jinja template."""

import json
import shutil
from datetime import datetime
from importlib import resources

import pytest

import quantcheck
from quantcheck import QuantcheckError
from quantcheck._engines.encoders import Renderings, load_encoder
from quantcheck._errors import UnmeasurableError
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts import templates
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.rows import parse_row
from zoo import short, tiny

pytestmark = pytest.mark.engine

TOOL = {"parameters": {"type": "object", "properties": {}}, "name": "weather", "owner": "us"}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": None}}
USER = {"role": "user", "content": "Rain?"}
CALLING = {"role": "assistant", "tool_calls": [CALL], "reasoning_content": "Look it up."}
RESULT = {"role": "tool", "content": "Yes"}
ROWS = [
    {"messages": [USER]},
    {"messages": [USER], "system": "Be brief.", "chat_template_kwargs": {"mood": "glad"}},
    {"messages": [USER | {"name": "ann"}, {"role": "developer", "content": "Be brief."}, USER]},
    {"messages": [{"role": "developer", "content": "Be brief."}, USER]},
    {"messages": [USER, {"role": "assistant", "content": "No", "thinking": "Hm"}, USER]},
    {"messages": [USER, CALLING, RESULT], "tools": [TOOL]},
]
QUESTION, WITH_TOOLS = parse_row(ROWS[0], "row"), parse_row(ROWS[-1], "row")
# It prints all that it is given.
ECHO = "{{ messages | tojson }}{{ tools | tojson }}{{ mood }}{{ strftime_now('%d %b %Y') }}"
PARTS = (
    "{% for message in messages %}{{ message.role }}"
    "{% for part in message.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)
STRINGS = "{% for turn in messages %}{{ turn.content if turn.content is string }};{% endfor %}"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny.build("llama", tmp_path_factory.mktemp("bytewise"), tiny.byte_tokenizer())


@pytest.fixture
def model(weights, tmp_path):
    """A copy with these files in place of its template, and these settings in its config."""

    def make(files=(), **settings):
        folder = shutil.copytree(weights, tmp_path / str(len(list(tmp_path.iterdir()))))
        (folder / "chat_template.jinja").unlink()
        config = json.loads((folder / "config.json").read_text()) | settings
        for name, text in (dict(files) | {"config.json": json.dumps(config)}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, "utf-8")
        return folder

    return make


def tekken():
    return (resources.files("mistral_common") / "data/tekken_240911.json").read_text("utf-8")


def encoder(folder, *argv, in_vllm=True):
    tokenizer = load_tokenizer(str(folder), trust_remote_code=False)
    return load_encoder(tokenizer, folder, EngineFlags().followed_by(argv), in_vllm=in_vllm)


def text(encoder, prompt):
    return encoder.tokenizer.decode(encoder.encode(prompt))


@pytest.fixture
def without_vllm(monkeypatch):
    monkeypatch.setattr("quantcheck._engines.encoders.find_spec", lambda _: None)


@pytest.mark.parametrize(
    ("files", "argv"),
    [
        ({"chat_template.jinja": ECHO}, []),
        ({"chat_template.jinja": PARTS}, []),
        ({"chat_template.jinja": STRINGS}, []),
        ({"chat_template.jinja": PARTS, "additional_chat_templates/tool_use.jinja": ECHO}, []),
        ({"chat_template.jinja": ECHO}, ["--chat-template-content-format", "openai"]),
        ({"chat_template.jinja": ECHO}, ["--default-chat-template-kwargs", '{"mood": "sad"}']),
        ({"chat_template.jinja": PARTS}, ["--chat-template", ECHO]),
        ({}, ["--chat-template", "template_chatml.jinja"]),
    ],
)
def test_without_vllm_a_template_is_given_what_vllm_gives_it(model, files, argv):
    folder = model(files)
    vllms, ours = encoder(folder, *argv), encoder(folder, *argv, in_vllm=False)
    assert (type(vllms).__name__, type(ours)) == ("VllmEncoder", JinjaEncoder)
    for prompt in (parse_row(row, "row") for row in ROWS):
        assert "Rain?" in text(vllms, prompt)
        assert text(ours, prompt) == text(vllms, prompt)


def test_each_flag_that_renders_chats_takes_effect(model, tmp_path):
    (tmp_path / "echo.jinja").write_text(ECHO)
    flags = ["--chat-template", str(tmp_path / "echo.jinja")]
    flags += ["--chat-template-content-format", "openai"]
    flags += ["--default-chat-template-kwargs.mood", "sad"]
    assert text(encoder(model({"chat_template.jinja": PARTS}), *flags), QUESTION) == (
        '[{"role": "user", "content": [{"type": "text", "text": "Rain?"}]}]nullsad15 Jan 2026'
    )
    with pytest.raises(QuantcheckError, match="neither a file here nor a Jinja template"):
        encoder(model(), "--chat-template", "absent.jinja")


def test_a_processors_template_comes_first_unless_there_are_tools(model):
    files = {"chat_template.jinja": ECHO, "preprocessor_config.json": "{}"}
    files["chat_template.json"] = json.dumps({"chat_template": PARTS})
    ours = encoder(model(files), in_vllm=False)
    assert (text(ours, QUESTION), ours.template(WITH_TOOLS)) == ("user[Rain?]", ECHO)


def test_mistrals_chats_are_rendered_by_mistral_common(model):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = model({"tekken.json": tekken()}, vocab_size=2**17)
    mistrals, ours = MistralTokenizer.from_file(str(folder / "tekken.json")), encoder(folder)
    tools = [{"type": "function", "function": {**TOOL, "description": "Rain or shine."}}]
    del tools[0]["function"]["owner"]
    for prompt in (QUESTION, WITH_TOOLS.model_copy(update={"tools": tools})):
        messages = [
            {key: value for key, value in turn.items() if key != "reasoning_content"}
            for turn in prompt.messages
        ]
        request = ChatCompletionRequest.from_openai(messages, prompt.tools)
        expected = mistrals.encode_chat_completion(request).tokens
        assert ours.encode(prompt.model_copy(update={"messages": messages})) == expected
    raw = mistrals.instruct_tokenizer.tokenizer.encode("Rain?", bos=True, eos=False)
    assert ours.encode(parse_row({"text": "Rain?"}, "row")) == raw


@pytest.mark.parametrize(
    ("mode", "ending"), [("deepseek_v32", "</think>"), ("deepseek_v4", "<think>")]
)
def test_deepseeks_chats_are_rendered_by_vllms_code(model, mode, ending):
    deepseek = encoder(model(), "--tokenizer-mode", mode, in_vllm=False)
    assert text(deepseek, QUESTION).endswith(
        f"<\uff5cUser\uff5c>Rain?<\uff5cAssistant\uff5c>{ending}"
    )
    assert "Look it up." in text(
        deepseek, WITH_TOOLS.model_copy(update={"chat_template_kwargs": {"thinking": True}})
    )

    def with_kwargs(**kwargs):
        prompt = QUESTION.model_copy(update={"chat_template_kwargs": kwargs})
        return deepseek.encode_to_fit(prompt, context=None, new_tokens=1, vocabulary=None)

    assert with_kwargs(enable_thinking=True) != with_kwargs(enable_thinking=False)
    with pytest.raises(QuantcheckError, match="does not read enable_think"):
        with_kwargs(enable_think=True)


def test_the_model_types_with_a_fallback_template_include_vllms():
    from vllm.transformers_utils.chat_templates import registry

    assert {*templates.FALLBACK_TYPES} >= {*registry._MODEL_TYPE_TO_CHAT_TEMPLATE_FALLBACK}


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({}, {"architectures": ["DeepseekV32ForCausalLM"]}),
        ({"chat_template.jinja": ECHO}, {"architectures": ["DeepseekV4ForCausalLM"]}),
        ({"tekken.json": "{}"}, {}),
        ({"tekken.json": "{}", "consolidated.safetensors": "", "chat_template.jinja": ECHO}, {}),
        ({}, {"model_type": "paligemma"}),
    ],
)
def test_a_chat_that_only_vllm_can_render_is_never_run_as_raw_text(
    model, without_vllm, files, settings
):
    renderings = Renderings(model(files, **settings), EngineFlags())
    with pytest.raises(UnmeasurableError, match=r"vLLM renders this model's chats.*not installed"):
        next(renderings.of(QUESTION))
    assert len(next(renderings.of(parse_row({"text": "Rain?"}, "row")))) == 5


def test_a_template_prints_the_date_that_it_is_asked_for(model):
    renderings = Renderings(model({"chat_template.jinja": ECHO}), EngineFlags(), in_vllm=True)
    first, second = renderings.of(QUESTION, (datetime(2027, 1, 1), datetime(2027, 1, 2)))
    assert sum(old != new for old, new in zip(first, second, strict=True)) == 1


def test_a_base_model_gets_text_to_continue(model):
    for base in (encoder(model()), encoder(model(), in_vllm=False)):
        assert base.is_base_model
        assert text(base, parse_row("Once upon a time \n", "row")) == "Once upon a time"
        built_in = QUESTION.model_copy(update={"cut_to": 256})
        assert text(base, built_in) == "User: Rain?\nAssistant:"


def test_a_recording_that_was_encoded_the_old_way_is_no_drift(
    model, compare_here, tmp_path, monkeypatch
):
    reference, recording = model(), tmp_path / "recording"
    with monkeypatch.context() as patch:
        old_way = property(lambda prompt: f"{prompt.preview}\n\n")
        patch.setattr("quantcheck._prompts.rows.Prompt.as_text", old_way)
        quantcheck.record(reference, out=recording, engine="transformers", **short.KEYWORDS)
    report = compare_here(recording, reference)
    assert "prompt-drift" not in {finding["code"] for finding in report["findings"]}
    assert "The recording has 2 of its prompts" in json.dumps(report["findings"])
    drifted = compare_here(recording, model({"chat_template.jinja": STRINGS}))
    (drift,) = (finding for finding in drifted["findings"] if finding["code"] == "prompt-drift")
    assert drift["evidence"]["prompts"] == [0, 1]


def test_a_run_whose_chats_cant_be_rendered_is_inconclusive(model, quickly, short_flags):
    report = quickly("smoke", model({"tekken.json": "{}"}), *short_flags)
    assert report["verdict"] == "inconclusive"
    assert "vLLM renders this model's chats with mistral_common" in json.dumps(report["checks"])
