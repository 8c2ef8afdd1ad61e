"""A tiny model that thinks and calls a tool, whatever it is asked: each token decides the next."""

import itertools

from zoo import tiny

# The last token of every prompt.
START = ":"
CALL = '{"name": "get_weather", "arguments": {"city": "Lima"}}'
THOUGHTS = [f" step{number * 37 % 101}x{number}" for number in range(40)]
SCRIPT = ["<think>", *THOUGHTS, "</think>", "<tool_call>", CALL, "</tool_call>", "</s>"]
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for it in messages %}<s>{{ it.role }}\n{{ it.content }}</s>{% endfor %}<s>assistant" + START
)
CONTEXT, _EMBEDDING_SIZE, _GAIN = 768, 20.0, 0.25


def build(folder, changes=None):
    """Save a model that recites SCRIPT. `changes` gives some of its tokens another to follow."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(SCRIPT[:-1])
    tokenizer.chat_template = _TEMPLATE
    sizes = {"vocab_size": 320, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    model = tiny.model("llama", **sizes, eos_token_id=tokenizer.eos_token_id)
    embedding, lm_head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    # The layer then adds too little to change the next token.
    embedding.normal_(std=_EMBEDDING_SIZE)
    model.model.norm.weight.data.fill_(1)
    for token, following in (dict(itertools.pairwise([START, *SCRIPT])) | (changes or {})).items():
        (row,), (next_row,) = tokenizer([token, following], add_special_tokens=False)["input_ids"]
        lm_head[next_row] += _GAIN * embedding[row] / _EMBEDDING_SIZE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
