import pytest

from quantcheck._engines.crash import explain, root_error
from quantcheck._engines.process import Ending

WORKER_LOG = """\
(Worker pid=7) INFO 01-02 03:04:05 [loader.py:1] Loading weights
(Worker pid=7) ERROR 01-02 03:04:05 [executor.py:9] Traceback (most recent call last):
(Worker pid=7) ERROR 01-02 03:04:05 [executor.py:9]   File "/x/parameter.py", line 200, in load_qkv
(Worker pid=7) ERROR 01-02 03:04:05 [executor.py:9]     assert a.shape == b.shape
(Worker pid=7) ERROR 01-02 03:04:05 [executor.py:9] AssertionError
(EngineCore pid=5) Traceback (most recent call last):
(EngineCore pid=5) Exception: WorkerProc initialization failed due to an exception
"""


def explained(tmp_path, error, log="", on_cpu=True):
    (tmp_path / "log").write_text(log)
    return explain(Ending({"crash": error}, "loading", 0), tmp_path / "log", on_cpu=on_cpu)


def test_the_workers_error_is_dug_out_from_under_the_drivers(tmp_path):
    crash = explained(tmp_path, "RuntimeError: Engine core initialization failed.", WORKER_LOG)
    assert crash.error == "AssertionError in load_qkv (parameter.py:200)"


def test_a_worker_that_dies_without_a_word_is_named_with_its_signal(tmp_path):
    log = "Worker proc VllmWorker-0 died unexpectedly (exit code: -11), shutting down executor."
    crash = explained(tmp_path, "RuntimeError: cancelled", log)
    assert crash.error.startswith("VllmWorker-0 died: Segmentation fault")


def test_a_bare_assertion_is_given_its_place():
    def load_shard():
        raise AssertionError

    with pytest.raises(RuntimeError) as raised:
        try:
            load_shard()
        except AssertionError as error:
            raise RuntimeError("wrapped") from error
    assert "AssertionError in" in root_error(raised.value)
    assert "load_shard (test_crash.py:" in root_error(raised.value)


@pytest.mark.parametrize(
    ("error", "on_cpu", "kind"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", False, "out-of-memory"),
        ("ValueError: Failed to find a kernel that can implement the layer", True, "no-kernel"),
        ("ValueError: Failed to find a kernel that can implement the layer", False, "crash"),
        ("ValueError: current platform cpu does not support ray.", True, "no-kernel"),
        ("KeyError: 'layers.0.mlp.weight_scale'", True, "crash"),
    ],
)
def test_only_the_checkpoints_own_fault_is_a_crash(tmp_path, error, on_cpu, kind):
    assert explained(tmp_path, error, on_cpu=on_cpu).kind == kind
