"""These tests need a GPU, torch and transformers, and neither vLLM nor a download."""

import pytest
import torch

from zoo import tiny


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A tiny random model, with a tokenizer of single bytes."""

    def make(architecture, **settings):
        folder = tmp_path_factory.mktemp(architecture)
        return tiny.build(architecture, folder, tiny.byte_tokenizer(), **settings)

    return make
