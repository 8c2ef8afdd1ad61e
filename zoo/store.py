"""Checkpoints made by the real quantizers, kept between runs."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from quantcheck._checkpoint.locate import locate
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATED = ("gptq", "smoothed", "nvfp4")
_QUANTIZE = Path(__file__).with_name("quantize.py")


def reference():
    return locate(MODEL).folder


def install(requirements, target):
    """Pinned packages, in a folder for PYTHONPATH and not in the project's environment."""
    command = [ROOT / ".cache/installer/bin/uv", "pip", "install", "--quiet", "--no-deps"]
    command += ["--python", sys.executable, "--target", target, "--link-mode", "copy"]
    command += ["--compile-bytecode", "--require-hashes"]
    subprocess.run([*command, "-r", ROOT / f"requirements/{requirements}.txt"], check=True)
    return target


def quantize(source, targets, calibration=None, options=()):
    """Make each `{recipe: folder}` that is missing, in the quantizers' own environment."""
    jobs = [f"{recipe}={folder}" for recipe, folder in targets.items() if not folder.exists()]
    if not jobs:
        return targets
    subprocess.run([ROOT / "scripts/setup", "quantizers"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        if calibration is None:
            calibration = Path(scratch, "calibration.txt")
            prompts = load_prompts(None, PRESETS["standard"])
            calibration.write_text("\n\n".join(it.text or it.preview for it in prompts), "utf-8")
        python = ROOT / ".venv-quantizers/bin/python"
        command = [python, _QUANTIZE, source, calibration, *jobs, *options]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"quantizing failed:\n{done.stderr[-3000:]}")
    return targets


def quantized(*recipes, calibration=None):
    """Copies of the small model, by recipe."""
    text = hashlib.sha256(calibration.read_bytes()).hexdigest()[:8] if calibration else "built-in"
    names = {recipe: f"{recipe}-{text}" if recipe in CALIBRATED else recipe for recipe in recipes}
    folder = ROOT / ".cache/checkpoints"
    folder.mkdir(parents=True, exist_ok=True)
    return quantize(reference(), {it: folder / name for it, name in names.items()}, calibration)
