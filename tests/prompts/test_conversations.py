"""Message layouts, tools and template arguments, as far as the token ids."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from quantcheck import QuantcheckError
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.serving.measure.answers import generate
from quantcheck._checks.serving.rules import assess_server
from quantcheck._engines.openai.client import Server
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.jinja_encoder import JinjaEncoder
from quantcheck._prompts.markers import answer_text
from quantcheck._prompts.rows import parse_row
from quantcheck._prompts.sources import load_prompts
from quantcheck._schema.report import Model, Run

QUICK = PRESETS["quick"]
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
SHAREGPT = {
    "system": "Be brief.",
    "tools": json.dumps([WEATHER]),
    "conversations": [
        {"from": "human", "value": "Rain?", "weight": 0},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "Yes"},
        {"from": "gpt", "value": "It rains."},
    ],
}
OPENAI = {
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"content": [{"type": "text", "text": "Rain?"}], "role": "User"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "Yes"},
    ],
}
TEMPLATE = (
    "{% for it in tools or [] %}({{ it.function.name }}){% endfor %}"
    "{% for it in messages %}{{ it.role }}:{{ it.content }}"
    "{% for call in it.tool_calls %}{{ call.function.arguments.city }}{% endfor %};{% endfor %}"
    "{% if enable_thinking %}[THINK]\n\n{% endif %}"
)


@pytest.fixture
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(["</s>", "[THINK]", "[/THINK]", "[TOOL_CALLS]"])
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=TEMPLATE)


def encoded(row, tokenizer, **options):
    (prompt,) = load_prompts([row], QUICK, **options)
    encoder = JinjaEncoder(tokenizer, Path(os.devnull), EngineFlags())
    return encoder.encode_to_fit(prompt, context=None, new_tokens=1, vocabulary=None)


def test_every_layout_of_a_conversation_is_the_same_prompt(tokenizer):
    batch_line = {"custom_id": "1", "url": "/v1/chat/completions", "body": OPENAI}
    assert (
        len({prompt.digest for prompt in load_prompts([SHAREGPT, OPENAI, batch_line], QUICK)}) == 1
    )
    text = tokenizer.decode(encoded(SHAREGPT, tokenizer))
    assert text == "(weather)system:Be brief.;user:Rain?;assistant:Oslo;tool:Yes;"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": [{"from": "speaker", "value": "Hi"}]}, "unknown role 'speaker'"),
        ({"messages": [{"role": "usr", "content": "Hi"}]}, "Did you mean user"),
        ({"messages": [{"role": "user", "content": [{"input_audio": "a"}]}]}, "must be text"),
        ({"prompt": "Hi", "tools": [{"description": "?"}]}, "needs a function's name"),
        ({"prompt": "Hi", "tools": "weather"}, "tools is text that is not JSON"),
        ({"prompt": "Hi", "messages": OPENAI["messages"]}, "Choose one with --prompts-column"),
    ],
)
def test_a_bad_conversation_is_named(row, message):
    with pytest.raises(QuantcheckError, match=rf"prompts\[1\]: .*{message}"):
        load_prompts(["Fine", row], QUICK)


def test_tools_and_template_arguments_make_another_prompt():
    rows = [{}, {"tools": [WEATHER]}, {"chat_template_kwargs": {"enable_thinking": True}}]
    assert len({parse_row({"prompt": "Hi"} | row, "").digest for row in rows}) == 3


def test_a_built_in_prompt_is_the_same_on_a_machine_with_less_memory():
    prompts = load_prompts(None, PRESETS["standard"])
    same = [
        prompt.digest == prompt.model_copy(update={"cut_to": 1024}).digest for prompt in prompts
    ]
    assert all(same[:12])
    assert not same[-1]


def test_template_arguments_reach_built_in_prompts_and_a_rows_own_win():
    prompts = load_prompts(None, QUICK, chat_template_kwargs='{"a": 1}')
    assert {str(prompt.chat_template_kwargs) for prompt in prompts if prompt.messages} == {
        "{'a': 1}"
    }
    row = {"prompt": "Hi", "chat_template_kwargs": {"a": 2}}
    (prompt,) = load_prompts([row], QUICK, chat_template_kwargs={"a": 1, "b": 1})
    assert prompt.chat_template_kwargs == {"a": 2, "b": 1}


@pytest.mark.parametrize("kwargs", ["{enable_thinking: False}", "[1]", {"a": object()}])
def test_template_arguments_must_be_a_json_object(kwargs):
    with pytest.raises(QuantcheckError, match="--chat-template-kwargs"):
        load_prompts(None, QUICK, chat_template_kwargs=kwargs)


def test_what_the_template_would_drop_is_refused(tokenizer):
    with pytest.raises(QuantcheckError, match="does not read enable_think"):
        encoded("Hi", tokenizer, chat_template_kwargs={"enable_think": True})
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(QuantcheckError, match="ignores them"):
        encoded(OPENAI, tokenizer)


def test_an_answer_keeps_its_markers_and_the_block_that_the_template_opened(tokenizer):
    def text(answer, **template_kwargs):
        prompt_ids = encoded("Hi", tokenizer, chat_template_kwargs=template_kwargs)
        return answer_text(tokenizer, prompt_ids, tokenizer.encode(answer))

    assert text("Hello</s>") == "Hello"
    assert text("[TOOL_CALLS]f{}</s>") == "[TOOL_CALLS]f{}"
    assert text("Hm[/THINK]Yes</s>", enable_thinking=True) == "[THINK]Hm[/THINK]Yes"
    assert text("Hm</s>", enable_thinking=True) == "[THINK]Hm"


def test_a_server_is_sent_tools_and_template_arguments_and_its_calls_are_read():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            arguments = '{"city": "Oslo"' + ("" if bodies[-1]["temperature"] else "}")
            call = {"function": {"name": "weather", "arguments": arguments}}
            message = {"reasoning": "I should look.", "tool_calls": [call]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    prompts = load_prompts([SHAREGPT], QUICK, chat_template_kwargs={"enable_thinking": True})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client = Server(f"http://127.0.0.1:{server.server_port}", timeout=20)
        generate(client, prompts, QUICK, None, lambda *_: None)
        server.shutdown()
    assert bodies[0]["tools"] == OPENAI["tools"]
    assert bodies[0]["chat_template_kwargs"] == {"enable_thinking": True}
    *_, asking, result = bodies[0]["messages"]
    assert result["tool_call_id"] == asking["tool_calls"][0]["id"]
    run = Run(quantcheck="", created="", engine="server", quantized=Model(source=client.url))
    assessed = assess_server(Evidence("smoke", run, prompts=prompts, served=client.seen))
    problems, rates = assessed.problems, assessed.tables["behaviours"]
    assert [(rate.quantized_sound, rate.quantized_begun) for rate in rates] == [
        (2, 2),
        (1, 2),
        (1, 1),
    ]
    assert [(problem.code, problem.severity) for problem in problems] == [
        ("broken-tool-calls", "warn")
    ]
