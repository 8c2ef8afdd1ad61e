"""Checkpoints made by the real quantizers, kept between runs."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from quantcheck._checkpoint.locate import locate
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-160m"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# How their copies' folders start, and what else stays in 16 bits.
_OTHER_MODELS = {
    GRANITE: ("granite-", "re:.*router.*"),
    PYTHIA: ("pythia-", "embed_out"),
    SMOLVLM: ("smolvlm-", "re:.*(vision_model|connector).*"),
}
CALIBRATED = ("gptq", "smoothed", "nvfp4")
_QUANTIZE = Path(__file__).with_name("quantize.py")


def reference(model=MODEL):
    return locate(model).folder


def install(requirements, target):
    """Pinned packages, in a folder for PYTHONPATH and not in the project's environment."""
    command = [ROOT / ".cache/installer/bin/uv", "pip", "install", "--quiet", "--no-deps"]
    command += ["--python", sys.executable, "--target", target, "--link-mode", "copy"]
    command += ["--compile-bytecode", "--require-hashes"]
    subprocess.run([*command, "-r", ROOT / f"requirements/{requirements}.txt"], check=True)
    return target


def quantize(source, targets, calibration=None, options=()):
    """Make each `{recipe: folder}` that is missing, in the quantizers' own environment."""
    if not all(it.exists() for it in targets.values()):
        # Two of the tests' processes may want the same.
        with FileLock(ROOT / ".cache/quantizing.lock"):
            if jobs := [f"{recipe}={it}" for recipe, it in targets.items() if not it.exists()]:
                _run_quantizers(source, jobs, calibration, options)
    return targets


def _run_quantizers(source, jobs, calibration, options):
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


def quantized(*recipes, calibration=None, model=MODEL):
    """Copies of a small real model, by recipe."""
    text = hashlib.sha256(calibration.read_bytes()).hexdigest()[:8] if calibration else "built-in"
    names = {recipe: f"{recipe}-{text}" if recipe in CALIBRATED else recipe for recipe in recipes}
    folder, (prefix, left_out) = ROOT / ".cache/checkpoints", _OTHER_MODELS.get(model, ("", None))
    folder.mkdir(parents=True, exist_ok=True)
    targets = {recipe: folder / f"{prefix}{name}" for recipe, name in names.items()}
    return quantize(reference(model), targets, calibration, ["--ignore", left_out] * bool(left_out))


if __name__ == "__main__":
    print(*quantized(*sys.argv[1:]).values(), sep="\n")
