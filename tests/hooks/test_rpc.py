import math
from typing import get_type_hints

import msgspec
import pytest
import torch

from quantcheck._checks.logits.same_file import SameFile
from quantcheck._checks.probes.capture import Probed, inputs_and_outputs, probe
from quantcheck._checks.probes.records import NormChange
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks import rpc


def test_a_reply_comes_back_with_its_types_its_nan_and_its_views():
    rows = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    change = NormChange(site="0.norm", error=math.nan, gain=1)
    sent = Probed([change], [], {"0.gated": "why"})
    reply = rpc.unpack_reply(probe, rpc.pack(sent))
    assert (reply.norms[0].site, reply.unprobed) == ("0.norm", {"0.gated": "why"})
    assert math.isnan(reply.norms[0].error)
    views = rpc.unpack_reply(inputs_and_outputs, rpc.pack([(rows, rows.T)]))
    torch.testing.assert_close(views, [(rows, rows.T)])


def test_a_workers_error_skips_the_check():
    with pytest.raises(UnmeasurableError, match="no such layer"):
        rpc.unpack_reply(probe, "no such layer")


@pytest.mark.parametrize("name", sorted(rpc.CALLS | rpc.HOOKS))
def test_every_call_and_hook_has_types_that_can_cross(name):
    for kind in get_type_hints((rpc.CALLS | rpc.HOOKS)[name]).values():
        assert msgspec.msgpack.decode(b"\xc0", type=kind | None) is None


@pytest.mark.parametrize(
    "name",
    [
        "math:sqrt",
        "quantcheck._hooks.rpc:pack",
        "quantcheck._checks.range.capture:watch_ranges",
    ],
)
def test_only_a_marked_worker_call_is_served(name):
    with pytest.raises(LookupError):
        rpc.serve(None, name, rpc.pack({}))


def test_another_file_at_the_drivers_path_is_not_taken_for_its_own(tmp_path):
    path, other = tmp_path / "head", tmp_path / "other"
    path.write_text("ours")
    other.write_text("else")
    sent = msgspec.msgpack.decode(rpc.pack(SameFile.at(path)), type=SameFile)
    assert sent.is_here()
    other.replace(path)
    assert not sent.is_here()
    path.unlink()
    assert not sent.is_here()
