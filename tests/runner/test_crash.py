import pytest

from quantcheck._runner.crash import explain, root_error
from quantcheck._runner.process import Outcome
from quantcheck._runner.protocol import Failure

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
    return explain(Outcome(Failure(error), "loading", 0), tmp_path / "log", on_cpu=on_cpu)


def test_the_workers_error_is_dug_out_from_under_the_drivers(tmp_path):
    crash = explained(tmp_path, "RuntimeError: Engine core initialization failed.", WORKER_LOG)
    assert crash.error == "AssertionError in load_qkv (parameter.py:200)"


def test_a_worker_that_dies_silently_is_named_with_its_signal(tmp_path):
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
        ("ValueError: Failed to find a kernel. Marlin requires capability 75", False, "no-kernel"),
        (
            "ValueError: Failed to find a kernel. K=96 not divisible by group size 64",
            False,
            "crash",
        ),
        ("RuntimeError: OC is not multiple of Group size", False, "crash"),
        ("AssertionError in QKVLinear.load_qkv_weight (parameter.py:200)", False, "crash"),
        ("AssertionError: Error in memory profiling. Initial free memory 9 GiB", False, "machine"),
        ("TimeoutError: RPC call to execute_model timed out.", False, "hang"),
        ("RuntimeError: DeepGEMM backend is not available or outdated.", False, "machine"),
        ("RuntimeError: _C::any_quant() expected at most 0 argument(s)", True, "no-kernel"),
        ("AttributeError: '_OpNamespace' '_C' object has no attribute 'x'", False, "no-kernel"),
        # Each has a word that a checkpoint's errors have too.
        (
            "RuntimeError: the quantization kernel's config is not properly set",
            False,
            "unexplained",
        ),
        ("RuntimeError: the tokenizer's thread pool has shut down", False, "unexplained"),
        ("ValueError: Model architectures ['X'] failed to be inspected", False, "unexplained"),
        ("ValueError: current platform cpu does not support ray.", True, "no-kernel"),
        ("KeyError: 'layers.0.mlp.weight_scale'", True, "crash"),
    ],
)
def test_only_the_checkpoints_own_fault_is_a_crash(tmp_path, error, on_cpu, kind):
    assert explained(tmp_path, error, on_cpu=on_cpu).kind == kind


@pytest.mark.parametrize(
    ("error", "kind", "advice"),
    [
        ("OSError: [Errno 28] No space left on device: '/psm_4f2a'", "machine", "--shm-size"),
        ("SafetensorError: No space left on device (os error 28)", "machine", "disk space"),
        ("DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1970", "machine", "NCCL_DEBUG"),
        ("RuntimeError: Ninja build failed. Ninja output: nvcc fatal", "machine", "compiler"),
        ("RuntimeError: Failed to find C compiler.", "machine", "compiler"),
        ("RuntimeError: The NVIDIA driver on your system is too old", "machine", "nvidia-smi"),
        ("ImportError: _C.abi3.so: undefined symbol: _ZN3c10", "machine", "Install"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "out-of-memory", "more GPUs"),
        (
            "ValueError: max_num_seqs (63) exceeds available Mamba cache blocks",
            "out-of-memory",
            "seqs",
        ),
        ("DistBackendError: NCCL error: an illegal memory access", "unexplained", "out of bounds"),
        (
            "ValueError: Model architectures ['X'] are not supported for now",
            "crash",
            "architectures",
        ),
        ("OSError: Can't load image processor for '/m'", "crash", "processor's files"),
        ("ValueError: Couldn't instantiate the backend tokenizer", "crash", "tokenizer files"),
        ("KeyError: 'layers.0.mlp.weight_scale'", "crash", "quantization config"),
    ],
)
def test_the_advice_fits_the_root_error(tmp_path, error, kind, advice):
    crash = explained(tmp_path, error, on_cpu=False)
    assert (crash.kind, advice in crash.advice) == (kind, True)


def test_an_error_that_is_not_known_does_not_blame_the_quantization(tmp_path):
    crash = explained(tmp_path, "IndexError: list index out of range")
    assert (crash.kind, crash.advice) == ("unexplained", None)


@pytest.mark.parametrize(
    ("code", "log", "kind"),
    [
        (-7, "", "machine"),
        (-9, "", "out-of-memory"),
        (-6, "terminate called after throwing an instance of 'std::bad_alloc'", "out-of-memory"),
        (-11, "INFO 01-02 [shm.py:1] Using /dev/shm", "unexplained"),
    ],
)
def test_a_silent_death_goes_by_its_signal_and_the_log(tmp_path, code, log, kind):
    (tmp_path / "log").write_text(log)
    assert explain(Outcome(None, "loading", code), tmp_path / "log", on_cpu=True).kind == kind
