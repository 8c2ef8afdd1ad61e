"""The longest prompts and the demo, in real vLLM."""

import subprocess
import sys

from zoo import tiny
from zoo.command import quantcheck


def test_thorough_reaches_32000_tokens(tmp_path):
    model = tiny.build("llama", tmp_path / "model", max_position_embeddings=40_000)
    report = quantcheck("compare", model, model, "--preset", "thorough", "--max-new-tokens", "4")
    assert report["verdict"] == "pass", report["stdout"]
    assert report["prompts"][-1]["tokens"] == 31_999
    assert report["logits"]["by_position"][-1]["name"] == "16384+"


def test_the_demo_passes_the_healthy_copy_and_fails_the_broken_one():
    done = subprocess.run(
        [sys.executable, "-m", "quantcheck", "demo"], capture_output=True, text=True
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "First divergent: layer 7, model.layers.7.mlp.down_proj" in done.stdout
