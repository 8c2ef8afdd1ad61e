"""Full-vocabulary logprobs, the way each engine offers them to anyone.

    python -m reference.engines SEQUENCES.json OUT_FOLDER ENGINE=MODEL [ENGINE=MODEL ...]

SEQUENCES.json lists token ids and each one's first scored position. Run N leaves N.npy, [T, V].
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np


def from_vllm(model: str, sequences: list[dict[str, Any]], extension: str) -> np.ndarray:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_logprobs=-1,
        max_model_len=512,
        kv_cache_memory_bytes=2**27,
        worker_extension_cls=extension,
    )
    vocab_size = llm.model_config.get_vocab_size()
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False, flat_logprobs=True)
    prompts = [{"prompt_token_ids": sequence["token_ids"]} for sequence in sequences]
    rows = []
    for sequence, output in zip(sequences, llm.generate(prompts, params), strict=True):
        flat = output.prompt_logprobs
        for position in range(sequence["first_scored"], len(sequence["token_ids"])):
            entries = slice(flat.start_indices[position], flat.end_indices[position])
            rows.append(np.full(vocab_size, np.nan))
            rows[-1][flat.token_ids[entries]] = flat.logprobs[entries]
    return np.stack(rows)


def from_transformers(model: str, sequences: list[dict[str, Any]], _: str) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    rows = []
    with torch.no_grad():
        for sequence in sequences:
            logits = loaded(torch.tensor([sequence["token_ids"]])).logits[0]
            rows.append(logits[sequence["first_scored"] - 1 : -1].double().numpy())
    return np.concatenate(rows)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sequences", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--extension", default="", help="emulates kernels that this CPU lacks")
    args = parser.parse_args()
    sequences = json.loads(args.sequences.read_text())
    engines = {"vllm": from_vllm, "transformers": from_transformers}
    for number, (engine, _, model) in enumerate(run.partition("=") for run in args.runs):
        np.save(args.out / f"{number}.npy", engines[engine](model, sequences, args.extension))


if __name__ == "__main__":
    main()
