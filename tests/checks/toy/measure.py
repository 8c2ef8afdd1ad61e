from quantcheck._checks.toy import capture
from quantcheck._checks.toy.records import ToyRecord
from quantcheck._errors import UnmeasurableError


def record(session):
    with session.attempt("toy"):
        session.files.write("check-toy", {"output": _first_layers_output(session)})


def compare(session):
    session.unless_skipped(_measure_growth, "toy")


def _measure_growth(session):
    if not session.files.has("check-toy"):
        raise UnmeasurableError("the recording is older than this check")
    reference = session.files.read("check-toy")["output"]
    session.of(ToyRecord).growth = float(_first_layers_output(session).norm() / reference.norm())
    session.ran("toy")


def _first_layers_output(session):
    captured = session.prefill([session.manifest.sequences[0].token_ids], [capture.first_layer()])
    captured.require("toy")
    return session.take(captured, ["toy"])["toy"].float()
