"""Checkpoints made by the real quantizers, kept between runs."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from quantcheck._checkpoint.locate import locate
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
PYTHIA = "EleutherAI/pythia-160m"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# How their copies' folders start, and what else stays in 16 bits.
_OTHER_MODELS = {
    GRANITE: ("granite-", "re:.*router.*"),
    GRANITE_4: ("granite-4-", None),
    PYTHIA: ("pythia-", "embed_out"),
    OLMO: ("olmo-", None),
    SMOLVLM: ("smolvlm-", "re:.*(vision_model|connector).*"),
}
# The recipes whose result depends on the calibration text.
CALIBRATED = re.compile(r"(?!.*-export)(.*gptq.*|awq.*|autoround.*|smoothed.*|imatrix|nvfp4)")
# Tools with an environment of their own. A recipe of theirs starts with the name, and calibrates.
EXPORTERS = ("gptqmodel", "modelopt", "quark")
QUANTIZERS_PYTHON = ROOT / ".venv-quantizers/bin/python"
_QUANTIZE = Path(__file__).with_name("quantize.py")


def reference(model=MODEL):
    return locate(model).folder


def install(requirements, target, python=sys.executable):
    """Install pinned packages into a folder for PYTHONPATH, not the project's environment."""
    command = [ROOT / ".cache/installer/bin/uv", "pip", "install", "--quiet", "--no-deps"]
    command += ["--python", python, "--target", target, "--link-mode", "copy"]
    command += ["--compile-bytecode", "--require-hashes"]
    subprocess.run([*command, "-r", ROOT / f"requirements/{requirements}.txt"], check=True)
    return target


def environment(tool):
    """The variables under which QUANTIZERS_PYTHON has this exporter. Installs what is missing."""
    subprocess.run([ROOT / "scripts/setup", "quantizers"], check=True)
    if tool is None:
        return dict(os.environ)
    pins = hashlib.sha256((ROOT / f"requirements/{tool}.txt").read_bytes()).hexdigest()[:8]
    folder = ROOT / f".cache/exporters/{tool}-{pins}"
    with FileLock(ROOT / ".cache/exporters.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            install(tool, partial, QUANTIZERS_PYTHON).rename(folder)
    # Quark and GPTQModel build their C++ extensions with ninja.
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    return os.environ | {"PYTHONPATH": str(folder), "PATH": path}


def exporter_of(recipe):
    """The tool in EXPORTERS that a recipe names, or None for llm-compressor and AutoRound."""
    tool = recipe.partition("-")[0]
    return tool if tool in EXPORTERS else None


def quantize(source, targets, calibration=None, options=()):
    """Make each `{recipe: folder}` that is missing, in the quantizers' own environment."""
    if not all(folder.exists() for folder in targets.values()):
        # Two of the tests' processes may want the same.
        with FileLock(ROOT / ".cache/quantizing.lock"):
            jobs = defaultdict(list)
            for recipe, folder in targets.items():
                if not folder.exists():
                    jobs[exporter_of(recipe)].append(f"{recipe}={folder}")
            for tool in jobs:
                _run_quantizers(source, jobs[tool], calibration, options, environment(tool))
    return targets


def _run_quantizers(source, jobs, calibration, options, env):
    with tempfile.TemporaryDirectory() as scratch:
        if calibration is None:
            calibration = Path(scratch, "calibration.txt")
            prompts = load_prompts(None, PRESETS["standard"])
            calibration.write_text(
                "\n\n".join(prompt.text or prompt.preview for prompt in prompts), "utf-8"
            )
        command = [QUANTIZERS_PYTHON, _QUANTIZE, source, calibration, *jobs, *options]
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"quantizing failed:\n{done.stderr[-3000:]}")


def quantized(*recipes, calibration=None, model=MODEL):
    """Quantize a small real model, once for each recipe. Return the folders by recipe."""
    text = hashlib.sha256(calibration.read_bytes()).hexdigest()[:8] if calibration else "built-in"
    names = {
        recipe: f"{recipe}-{text}"
        if CALIBRATED.fullmatch(recipe) or exporter_of(recipe)
        else recipe
        for recipe in recipes
    }
    folder, (prefix, ignored) = ROOT / ".cache/checkpoints", _OTHER_MODELS.get(model, ("", None))
    folder.mkdir(parents=True, exist_ok=True)
    targets = {recipe: folder / f"{prefix}{name}" for recipe, name in names.items()}
    options = ["--ignore", ignored] if ignored else []
    return quantize(reference(model), targets, calibration, options)


if __name__ == "__main__":
    print(*quantized(*sys.argv[1:]).values(), sep="\n")
