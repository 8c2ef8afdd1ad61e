"""vLLM loads plugins in each of its processes, by their entry points."""

import os

from zoo import store


def environment(module, folder):
    """One in which vLLM calls the module's `register`."""
    (info := folder / "planted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    entry = f"[vllm.general_plugins]\nplanted = {module.__name__}:register\n"
    (info / "entry_points.txt").write_text(entry)
    paths = [str(folder), str(store.ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
