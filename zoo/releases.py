"""Later vLLM releases on a CPU: an official wheel's Python over the CPU build's compiled kernels.

They have the V2 model runner and, from 0.35, the Transformers backend for Llama, which is what GPU
users get. Triton's interpreter runs its kernels slowly, so this is a test rig and no way to serve.
"""

import hashlib
import importlib.util
import os
import shutil
from pathlib import Path

from filelock import FileLock

from zoo import store

_PINS = store.ROOT / "requirements/rig"
# The CPU build's own release comes first, and runs as it is installed.
RELEASES = ["0.32", *sorted(pins.stem for pins in _PINS.glob("*.txt"))]


def environment(release):
    """The variables under which `import vllm` gives this release. Installs what is missing."""
    paths = [str(store.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if release == RELEASES[0]:
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    pins = hashlib.sha256((_PINS / f"{release}.txt").read_bytes()).hexdigest()[:8]
    folder = store.ROOT / f".cache/rig/{release}-{pins}"
    with FileLock(store.ROOT / ".cache/rig.lock"):
        if not folder.exists():
            partial = folder.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            _port_to_cpu(store.install(f"rig/{release}", partial))
            partial.rename(folder)
    paths.insert(0, str(folder))
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "1"}


def _port_to_cpu(folder):
    package, cpu_build = folder / "vllm", Path(importlib.util.find_spec("vllm").origin).parent
    for library in list(package.rglob("*.so")):
        library.unlink()
    for library in cpu_build.glob("_C*.so"):
        shutil.copy(library, package)
    # vLLM picks its platform by this suffix.
    (info,) = folder.glob("vllm-*.dist-info")
    version = info.stem.removeprefix("vllm-")
    for path in (package / "_version.py", info / "METADATA"):
        path.write_text(path.read_text("utf-8").replace(version, f"{version}+cpu"), "utf-8")
    with (package / "triton_utils/importing.py").open("a") as file:
        file.write("\nHAS_TRITON = True\n")
