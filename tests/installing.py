"""The package as a user gets it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from zoo.store import ROOT

PIP = ROOT / ".cache/installer/bin/pip"


def build(folder):
    """Make a git repository of the project as it stands, and a wheel built from it."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for argv in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *argv], cwd=repository, check=True, capture_output=True)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository]
    subprocess.run(build, check=True, capture_output=True)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{repository.as_uri()}"}


def install(source, folder, without=()):
    """Install into a new environment that sees this one's packages, less those in `without`."""
    venv = folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (preinstalled := folder / "theirs").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in (*without, "quantcheck")):
            (preinstalled / entry.name).symlink_to(entry)
    (next(venv.glob("lib/*/site-packages")) / "theirs.pth").write_text(str(preinstalled))
    pip = [PIP, "--python", venv / "bin/python", "install", "--no-index", "--no-build-isolation"]
    done = subprocess.run([*pip, source], capture_output=True, text=True, cwd=folder)
    assert "Installing collected packages: quantcheck\n" in done.stdout, done.stdout + done.stderr
    return venv
