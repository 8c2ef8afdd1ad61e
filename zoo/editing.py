"""A checkpoint in memory, to be changed and saved as a copy."""

import json
import re
import shutil
from contextlib import suppress

import torch
from safetensors.torch import load_file, save_file

SCALES = ("weight_scale", "scales", "weight")


class Copy:
    """A checkpoint's tensors, configs and chat templates, to edit in place and then `save`."""

    def __init__(self, source):
        self.source = source
        self.tensors = {}
        for shard in sorted(source.glob("*.safetensors")):
            self.tensors |= load_file(shard)
        self.files = {}
        for path in source.glob("*config.json"):
            with suppress(ValueError):
                self.files[path.name] = json.loads(path.read_text("utf-8"))
        self.texts = {path.name: path.read_text("utf-8") for path in source.glob("*.jinja")}
        self.config = self.files["config.json"]
        self.bytes_to_cut = 0
        # Patterns of files that the copy is not to have.
        self.left_out = []
        # Tensors for a second shard, which comes with an index.
        self.second_shard = {}

    def file(self, name):
        """Read one of the checkpoint's JSON files. Changes to the result are saved."""
        return self.files.setdefault(name, json.loads((self.source / name).read_text("utf-8")))

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def replace(self, module, tensors):
        """Store a module as these tensors, keyed by leaf name, in place of its own."""
        self.tensors = {k: v for k, v in self.tensors.items() if not k.startswith(f"{module}.")}
        self.tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in tensors.items()}

    def scale_name(self, module):
        """The tensor that scales a module: its quantization scale, or else its weight."""
        return next(name for leaf in SCALES if (name := f"{module}.{leaf}") in self.tensors)

    def scales(self, module):
        """A module's scales, as a view [outputs, groups]. GPTQ and AWQ store them transposed."""
        name = self.scale_name(module)
        return self.tensors[name].T if name.endswith(".scales") else self.tensors[name]

    def multiply(self, module, factor):
        """Multiply a module's output by `factor`, through its scale or its weight."""
        name = self.scale_name(module)
        self.tensors[name] = (self.tensors[name].float() * factor).to(self.tensors[name].dtype)

    def in_int8(self, pattern):
        """Round the projections that `pattern` matches to W8A8, with no quantizer to start."""
        for name, weight in list(self.tensors.items()):
            if weight.ndim == 2 and re.fullmatch(rf"{pattern}\.weight", name):
                scale = (weight.float().abs().amax(1, keepdim=True) / 127).to(weight.dtype)
                codes = (weight.float() / scale).round().clamp(-128, 127).to(torch.int8)
                self.tensors |= {name: codes, f"{name}_scale": scale}
        numbers = {"num_bits": 8, "type": "int", "symmetric": True}
        group = {
            "targets": [f"re:{pattern}$"],
            "weights": numbers | {"strategy": "channel"},
            "input_activations": numbers | {"strategy": "token", "dynamic": True},
        }
        self.config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head"],
        }

    def set_dtype(self, dtype):
        self.config.pop("torch_dtype", None)
        self.config["dtype"] = dtype

    def save(self, folder):
        skipped = shutil.ignore_patterns("*.safetensors", "*.index.json", "dequantized")
        shutil.copytree(self.source, folder, ignore=skipped)
        weights = folder / "model.safetensors"
        save_file({k: v.contiguous() for k, v in self.tensors.items()}, weights, {"format": "pt"})
        with weights.open("r+b") as file:
            file.truncate(weights.stat().st_size - self.bytes_to_cut)
        if self.second_shard:
            save_file(self.second_shard, folder / "second.safetensors", {"format": "pt"})
            places = dict.fromkeys(self.tensors, weights.name)
            places |= dict.fromkeys(self.second_shard, "second.safetensors")
            self.files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
        texts = {name: json.dumps(value) for name, value in self.files.items()} | self.texts
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
        for path in (path for pattern in self.left_out for path in folder.glob(pattern)):
            path.unlink()
        return folder
