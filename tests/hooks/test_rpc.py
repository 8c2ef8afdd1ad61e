import math
from typing import get_type_hints

import msgspec
import pytest
import torch

from quantcheck._checks.logits.same_file import SameFile
from quantcheck._checks.probes.records import NormChange
from quantcheck._errors import UnmeasurableError
from quantcheck._hooks import rpc
from quantcheck._hooks.replies import Probed
from quantcheck._hooks.worker import CALLS, Instrument


def test_a_reply_comes_back_with_its_types_its_nan_and_its_views():
    rows = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    change = NormChange(site="0.norm", error=math.nan, gain=1)
    sent = Probed([change], [], {"0.gated": "why"})
    reply = rpc.unpack_reply(Instrument.probe, rpc.pack(sent))
    assert (reply.norms[0].site, reply.unprobed) == ("0.norm", {"0.gated": "why"})
    assert math.isnan(reply.norms[0].error)
    views = rpc.unpack_reply(Instrument.rows_and_answers, rpc.pack([(rows, rows.T)]))
    torch.testing.assert_close(views, [(rows, rows.T)])


def test_a_workers_error_skips_the_check():
    with pytest.raises(UnmeasurableError, match="no such layer"):
        rpc.unpack_reply(Instrument.probe, "no such layer")


@pytest.mark.parametrize("name", sorted(CALLS))
def test_every_call_has_types_that_can_cross(name):
    for kind in get_type_hints(CALLS[name]).values():
        assert msgspec.msgpack.decode(b"\xc0", type=kind | None) is None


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
