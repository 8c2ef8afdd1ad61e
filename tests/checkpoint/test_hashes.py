"""A run hashes a weight file while it scans the values."""

import hashlib
import os
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.hashes import Digest, Hashes, sha256
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.locate import locate
from quantcheck._checkpoint.streaming import HashingReader, Reader
from quantcheck._lint.drift.sketches import paired
from quantcheck._lint.run import module_map_of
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
    digest = Digest(tensor for tensor in checkpoint.tensors.values() if tensor.bytes)
    with HashingReader(checkpoint, path, digest) as reader:
        for tensor, count in zip(checkpoint.tensors.values(), blocks, strict=True):
            if count is not None:
                list(zip(range(count), reader.blocks(tensor), strict=False))
        reader.finish()
    assert digest.result().file == sha256(path)
    assert digest.result().tensors == each_hashed(checkpoint.tensors.values(), path.read_bytes())


def each_hashed(tensors, data):
    return {
        tensor.start: hashlib.sha256(data[tensor.start : tensor.start + tensor.bytes]).hexdigest()
        for tensor in tensors
        if tensor.bytes
    }


@given(edges=st.sets(st.integers(0, 99)), cuts=st.sets(st.integers(0, 99)), data=st.data())
def test_a_tensors_hash_is_the_same_wherever_the_blocks_are_cut(edges, cuts, data):
    spans = [span for span in pairwise(sorted(edges)) if data.draw(st.booleans())]
    tensors = [TensorInfo(Path(), "U8", (end - start,), start) for start, end in spans]
    digest, content = Digest(reversed(tensors)), bytes(range(100))
    for start, end in pairwise([0, *sorted(cuts), 100]):
        digest.update(content[start:end])
    assert digest.result().tensors == each_hashed(tensors, content)


def test_tensors_whose_hashes_are_equal_are_not_read_again(tiny_model, changed):
    reference = tiny_model()
    other = changed(reference, lambda copy: copy.multiply("model.norm", 2))
    ours, theirs = (read_checkpoint(locate(str(folder))) for folder in (other, reference))
    hashes, embedding, norm = Hashes(None), "model.embed_tokens.weight", "model.norm.weight"
    for checkpoint in (ours, theirs):
        hashes.by_name(checkpoint, id)
    with paired(ours, theirs, hashes) as pairing:
        with patch.object(Reader, "blocks", side_effect=AssertionError):
            assert pairing.is_unchanged(embedding, ours.tensors[embedding])
            assert pairing.change(embedding, ours.tensors[embedding]) == 0
        assert not pairing.is_unchanged(norm, ours.tensors[norm])
        assert pairing.change(norm, ours.tensors[norm]) == pytest.approx(1)


@pytest.mark.parametrize("left", [None, "", "0" * 64, '{"file": 1}'])
def test_a_later_run_knows_a_large_files_hashes_unless_their_memo_is_damaged(
    checkpoint, tmp_path, monkeypatch, left
):
    monkeypatch.setattr("quantcheck._checkpoint.hashes._MIN_MEMOIZED_BYTES", 2**20)
    first, later, tensor = Hashes(tmp_path), Hashes(tmp_path), checkpoint.tensors["t1.weight"]
    files = first.by_name(checkpoint, id)
    if left is not None:
        next(tmp_path.iterdir()).write_text(left)
    before = psutil.Process().io_counters().read_chars
    assert later.by_name(checkpoint, id) == files
    assert (psutil.Process().io_counters().read_chars - before < 2**20) == (left is None)
    assert later.of_tensor(tensor) == first.of_tensor(tensor) is not None


def test_the_scan_and_the_hashes_take_one_reading(tiny_quantized):
    checkpoint, hashes = read_checkpoint(locate(str(tiny_quantized["fp8"]))), Hashes(None)
    module_map = module_map_of(checkpoint, None, trusts_code=False)
    without_hashing, (path,) = scan(module_map, None, id), checkpoint.folder.glob("*.safetensors")
    before = psutil.Process().io_counters().read_chars
    assert scan(module_map, hashes, id) == without_hashing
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
