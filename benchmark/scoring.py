"""The scoring pass against bare prefill, in one engine.

As a program, it is that engine: `python -m benchmark.scoring RECORDING OUT.json`.
"""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmark.timing import command_cost, table
from quantcheck._runner.process import engine_environment
from zoo import store

TITLE = "Scoring"
# What scoring adds follows `lm_head`'s share of a model: a fifth, a sixth and a sixteenth in these.
MODELS = (store.MODEL, "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
REPEATS, ROWS, LENGTH = 3, 2, 512
# vLLM builds a Python object for every token of the vocabulary at every position.
FULL_LOGPROBS_TOKENS = 64


def section(scratch, _):
    prompts = scratch / "rows.jsonl"
    rows = ({"token_ids": list(range(n * 1000, n * 1000 + LENGTH))} for n in range(1, ROWS + 1))
    prompts.write_text("\n".join(map(json.dumps, rows)))
    columns = [_column(_measure(model, prompts, scratch)) for model in MODELS]
    return [
        f"{ROWS} sequences of {LENGTH} tokens in bf16, with one engine for each model; the best of "
        f"{REPEATS} turns. Scoring is the prefill with the peaks of every module, the self-check, "
        "mapping the reference's head, both models' logits, exact KL and the other token "
        f"statistics. `prompt_logprobs=-1` had {FULL_LOGPROBS_TOKENS} tokens, once. Each cell is "
        "ms a token, and its ratio to prefill and head.",
        "",
        *table(
            ("Pass", *(model.partition("/")[2] for model in MODELS)),
            ((name, *(column[name] for column in columns)) for name in columns[0]),
        ),
    ]


def _measure(model, prompts, scratch):
    recording, out = scratch / "recording", scratch / "out.json"
    argv = ("--preset", "quick", "--prompts", prompts, "--max-new-tokens", 2)
    command_cost("record", model, "--out", recording, *argv)
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1"}
    subprocess.run(
        [sys.executable, "-m", __name__, recording, out], check=True, env=env, capture_output=True
    )
    return json.loads(out.read_text())


def _column(times):
    bare = times["prefill"] + times["head"]
    passes = {
        "Bare vLLM's prefill": times["prefill"],
        "...and its head at every position": bare,
        "...and one more head, as exact KL needs": bare + times["head"],
        "**quantcheck's scoring**": times["scoring"],
        "`prompt_logprobs=-1`": times["logprobs"],
    }
    cells = {
        name: f"{1000 * seconds:.2f} (×{seconds / bare:.2f})" for name, seconds in passes.items()
    }
    return cells | {"...against scoring": f"×{times['logprobs'] / times['scoring']:.0f}"}


def _seconds_a_token(recording):
    import torch
    from vllm import SamplingParams

    from quantcheck._checkpoint.files import read_checkpoint
    from quantcheck._checkpoint.locate import locate
    from quantcheck._checks.logits.measure import compare
    from quantcheck._checks.logits.records import LogitsRecord
    from quantcheck._checks.logits.stored_lm_head import TOKENS_AT_ONCE
    from quantcheck._checks.session import Session
    from quantcheck._engines.interface import Launch, Request
    from quantcheck._engines.vllm.engine import VllmEngine
    from quantcheck._options.flags import EngineFlags
    from quantcheck._recording.store import read_manifest

    manifest, tokens = read_manifest(recording), ROWS * LENGTH
    flags = EngineFlags(extra=("--max-logprobs", "-1"))
    checkpoint = read_checkpoint(locate(manifest.reference.source))
    engine = VllmEngine(launch := Launch(checkpoint, flags, LENGTH + 64, 2 * tokens))
    session = Session(engine, launch, None, lambda **_: None).against(manifest, recording)
    # As a run does, once its engine has started.
    gc.freeze()
    (model,) = engine.core.apply_model(lambda module: module)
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
        "prefill": lambda: session.run(
            [Request(sequence.token_ids) for sequence in manifest.sequences]
        ),
        "head": head,
        "scoring": lambda: compare(session),
    }
    runs = [
        {name: _timed(action) / tokens for name, action in passes.items()} for _ in range(REPEATS)
    ]
    if not session.of(LogitsRecord).scores:
        raise RuntimeError("Scoring was skipped, so its time means nothing.")
    best = {name: min(run[name] for run in runs) for name in passes}
    return best | {"logprobs": _timed(logprobs) / FULL_LOGPROBS_TOKENS}


def _timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_seconds_a_token(Path(sys.argv[1]))))
    os._exit(0)
