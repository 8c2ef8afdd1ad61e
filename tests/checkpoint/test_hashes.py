"""A run hashes a weight file while it scans the values."""

import os

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.hashes import Hashes, sha256
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.streaming import HashingReader
from quantcheck._lint.run import survey_of
from quantcheck._lint.scan import scan


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hashed")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    sizes = (0, 3, 2**18, 2**20 + 5)
    tensors = {f"t{n}.weight": torch.arange(size).bfloat16() for n, size in enumerate(sizes)}
    save_file(tensors | {"packed": torch.arange(2**19).int()}, folder / "model.safetensors")
    return read_checkpoint(locate(str(folder)))


@given(blocks=st.lists(st.none() | st.integers(0, 6), min_size=5, max_size=5))
def test_the_hash_is_the_files_however_much_of_each_tensor_is_read(checkpoint, blocks):
    path = checkpoint.folder / "model.safetensors"
    with HashingReader(checkpoint, path) as reader:
        for tensor, count in zip(checkpoint.tensors.values(), blocks, strict=True):
            if count is not None:
                list(zip(range(count), reader.blocks(tensor), strict=False))
        assert reader.sha256() == sha256(path)


def test_the_scan_and_the_hashes_take_one_reading(tiny_quantized):
    checkpoint, hashes = read_checkpoint(locate(str(tiny_quantized["fp8"]))), Hashes(None)
    survey = survey_of(checkpoint, None, trusts_code=False)
    alone, (path,) = scan(survey, None, id), checkpoint.folder.glob("*.safetensors")
    before = psutil.Process().io_counters().read_chars
    assert scan(survey, hashes, id) == alone
    found = hashes.of(path)
    assert psutil.Process().io_counters().read_chars - before < 1.05 * path.stat().st_size
    assert found == sha256(path)


def test_a_file_that_changes_is_hashed_again(tmp_path):
    (path := tmp_path / "file").write_text("one")
    hashes = Hashes(tmp_path / "memo")
    first = hashes.of(path)
    path.write_text("two")
    os.utime(path, (1, 1))
    assert first != hashes.of(path) == sha256(path)
