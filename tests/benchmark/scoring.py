"""The scoring pass against bare prefill, in one engine.

As a program, it is that engine: `python -m tests.benchmark.scoring RECORDING OUT.json`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from quantcheck._engines.process import engine_environment
from tests.benchmark.timing import command_cost, table
from tests.zoo import store

TITLE = "Scoring"
REPEATS, ROWS, LENGTH = 3, 8, 512
# vLLM builds a Python object for every word of the vocabulary at every position.
FULL_LOGPROBS_TOKENS = 64


def section(scratch, _):
    prompts, recording, out = scratch / "rows.jsonl", scratch / "recording", scratch / "out.json"
    rows = ({"token_ids": list(range(n * 1000, n * 1000 + LENGTH))} for n in range(1, ROWS + 1))
    prompts.write_text("\n".join(map(json.dumps, rows)))
    command_cost(
        "record", store.MODEL, "--out", recording, "--preset", "quick", "--prompts", prompts
    )
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1"}
    subprocess.run(
        [sys.executable, "-m", __name__, recording, out], check=True, env=env, capture_output=True
    )
    times = json.loads(out.read_text())
    bare = times["prefill"] + times["head"]
    names = {
        "Bare vLLM's prefill": times["prefill"],
        "...and its head at every position": bare,
        "...and one more head, as exact KL needs": bare + times["head"],
        "quantcheck's scoring": times["scoring"],
        "`prompt_logprobs=-1`": times["logprobs"],
    }
    return [
        f"{store.MODEL} in bf16, {ROWS} sequences of {LENGTH} tokens, in one engine; the best of "
        f"{REPEATS}. Scoring is the prefill with the peaks of every module, the self-check, both "
        "models' logits, exact KL and the other token statistics. `prompt_logprobs=-1` had "
        f"{FULL_LOGPROBS_TOKENS} tokens, once.",
        "",
        *table(
            ("Pass", "ms a token", "Against prefill and head"),
            ((name, f"{1000 * it:.2f}", f"{it / bare:.2f}") for name, it in names.items()),
        ),
        "",
        f"Scoring is {times['logprobs'] / times['scoring']:.0f} times as fast as "
        "`prompt_logprobs=-1`.",
    ]


def _seconds_a_token(recording):
    import torch
    from vllm import SamplingParams

    from quantcheck._capture.scoring import TOKENS_AT_ONCE
    from quantcheck._checkpoint.files import read_checkpoint
    from quantcheck._checkpoint.locate import locate
    from quantcheck._engines.interface import Launch, Request
    from quantcheck._engines.vllm_engine.engine import VllmEngine
    from quantcheck._measure.logits import measure_scores
    from quantcheck._measure.session import Session
    from quantcheck._options import EngineFlags
    from quantcheck._recording.store import read_manifest
    from quantcheck._recording.tensors import TensorFiles
    from quantcheck._schema.measurements import Measurements

    manifest, tokens = read_manifest(recording), ROWS * LENGTH
    flags = EngineFlags(extra=("--max-logprobs", "-1"))
    engine = VllmEngine(
        Launch(read_checkpoint(locate(store.MODEL)), flags, LENGTH + 64, 2 * tokens)
    )
    session = Session(engine, None, LENGTH + 64, lambda **_: None)
    (model,) = engine.core.apply_model(lambda it: it)
    hidden = torch.randn(tokens, manifest.width, dtype=torch.bfloat16)

    @torch.inference_mode()
    def head():
        for block in hidden.split(TOKENS_AT_ONCE):
            model.compute_logits(block)

    def logprobs():
        ids = manifest.sequences[0].token_ids[:FULL_LOGPROBS_TOKENS]
        wanted = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        engine.core.add_request("0xfull", {"prompt_token_ids": ids}, wanted)
        while engine.core.has_unfinished_requests():
            engine.core.step()

    passes = {
        "prefill": lambda: session.run([Request(it.token_ids) for it in manifest.sequences]),
        "head": head,
        "scoring": lambda: measure_scores(
            session, manifest, TensorFiles(recording), Measurements(engine=session.info)
        ),
    }
    runs = [{name: _timed(it) / tokens for name, it in passes.items()} for _ in range(REPEATS)]
    best = {name: min(run[name] for run in runs) for name in passes}
    return best | {"logprobs": _timed(logprobs) / FULL_LOGPROBS_TOKENS}


def _timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_seconds_a_token(Path(sys.argv[1]))))
    os._exit(0)
