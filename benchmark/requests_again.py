"""Bare vLLM, on the settings and requests in a file that `requests_noted` wrote."""

import json
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def sampling(request):
    return SamplingParams(
        max_tokens=request["max_tokens"],
        **(request["sampling"] or {"temperature": 0.0}),
        ignore_eos=request["ignore_eos"],
        detokenize=False,
    )


def main():
    # The settings name the worker extension, which brings missing kernels and hooks nothing.
    settings, *batches = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    llm = LLM(**settings)
    for batch in batches:
        prompts = [{"prompt_token_ids": request["token_ids"]} for request in batch]
        llm.generate(prompts, list(map(sampling, batch)), use_tqdm=False)
    # As quantcheck's child does, and sooner than vLLM's own shutdown.
    os._exit(0)


if __name__ == "__main__":
    main()
