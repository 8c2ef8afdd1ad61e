"""A server's tokens as the reference's ids, from each way of spelling them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from quantcheck._checks.serving.measure.own_tokens import own_answer
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._engines.openai.replies import read_reply
from quantcheck._options.flags import EngineFlags
from tests.checks.serving.model_server import SPELLINGS
from zoo import store

WORDS = st.sampled_from(
    ["长城", "是", "Жёлтый", " чай", " café", "é", "°", " the", "😊", "\n", "。"]
)
TEXTS = st.lists(WORDS, min_size=1, max_size=8).map("".join)


@pytest.fixture(scope="module")
def byte_level():
    return Vocabulary(store.reference(), EngineFlags())


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "é"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str((folder := tmp_path_factory.mktemp("pieces")) / "tokenizer.json"))
    return Vocabulary(folder, EngineFlags())


def read(vocabulary, text, spelled):
    entries = [{"token": token, "logprob": -0.1} for token in spelled]
    choice = {"message": {"content": text}, "logprobs": {"content": entries}}
    reply = read_reply({"choices": [choice]}, len(spelled))
    return own_answer(reply, [1], len(spelled), [2], vocabulary)


def as_vllm_spells(pieces):
    """Spell tokens as vLLM does: a character goes whole to the token that completes it."""
    pending = b""
    for piece in pieces:
        pending += piece
        is_whole = "\ufffd" not in pending.decode(errors="replace")
        yield pending.decode() if is_whole else ""
        pending = b"" if is_whole else pending


@pytest.mark.parametrize("spelling", [*SPELLINGS, "vllm"])
@given(text=TEXTS)
def test_each_spelling_names_the_token_and_an_answer_is_read_whole(byte_level, spelling, text):
    token_ids = byte_level.encode(text, add_special_tokens=False)
    pieces = list(map(byte_level.bytes_of, token_ids))
    assert b"".join(pieces) == text.encode()
    spelled = list(
        as_vllm_spells(pieces) if spelling == "vllm" else map(SPELLINGS[spelling], pieces)
    )
    for index, token in enumerate(spelled):
        assert token_ids[index] in byte_level.candidates(token, token_ids[:index])
    answer = read(byte_level, text, spelled)
    assert (answer.token_ids, answer.is_whole) == (token_ids, True)


@pytest.mark.parametrize(
    "spelled",
    [
        ["a", " a", "é", "Ð", "¶"],
        ["a", "a", "é", "\ufffd", "\ufffd"],
        ["a", "▁a", "é", "<0xD0>", "<0xB6>"],
    ],
    ids=["latin-1", "each decoded alone", "pieces"],
)
def test_sentence_pieces_are_told_apart_by_the_text(sentence_piece, spelled):
    assert read(sentence_piece, "a aéж", spelled).token_ids == [257, 258, 259, 0xD0, 0xB6]
