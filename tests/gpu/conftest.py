"""These tests need a GPU, torch and transformers, and neither vLLM nor a download."""

import pytest
import tokenizers
import torch
import transformers

from zoo import tiny

_TEMPLATE = (
    "{% for it in messages %}<s>{{ it.role }}\n{{ it.content }}</s>{% endfor %}<s>assistant\n"
)


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A tiny random model, with a tokenizer of single bytes."""
    words = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.ByteLevelBPETokenizer({word: n for n, word in enumerate(words)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )

    def make(architecture, **settings):
        folder = tmp_path_factory.mktemp(architecture)
        tiny.model(architecture, **settings).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make
