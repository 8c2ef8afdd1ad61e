"""Test modules as vLLM plugins, which vLLM loads in each of its processes by entry point."""

import os

from zoo import store


def environment(module, folder):
    """Environment variables under which vLLM calls `module.register`. It writes into `folder`."""
    (info := folder / "planted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
    entry = f"[vllm.general_plugins]\nplanted = {module.__name__}:register\n"
    (info / "entry_points.txt").write_text(entry)
    paths = [str(folder), str(store.ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def after_loading(key, change):
    """Have vLLM call `change(model, value)` on each model whose config has this key."""
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    def load(self, vllm_config, *args, **kwargs):
        model = loaded(self, vllm_config, *args, **kwargs)
        if value := getattr(vllm_config.model_config.hf_config, key, None):
            change(model, value)
        return model

    loaded, BaseModelLoader.load_model = BaseModelLoader.load_model, load
