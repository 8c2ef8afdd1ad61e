"""Spelling passes over an id that the tokenizer lacks, and over nothing else."""

import pytest

from quantcheck._checks.detokenizer import Detokenizer
from zoo.tiny import byte_tokenizer


@pytest.mark.parametrize("token_id", [10**6, 2**40])
def test_an_id_past_the_vocabulary_is_shown_as_a_number(token_id):
    assert Detokenizer(byte_tokenizer()).token(token_id) == f"<id {token_id}>"


@pytest.mark.parametrize("token_id", [1.5, None])
def test_a_mistake_of_the_callers_is_not_swallowed(token_id):
    with pytest.raises(TypeError):
        Detokenizer(byte_tokenizer()).token(token_id)
