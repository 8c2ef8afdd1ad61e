"""What bare vLLM does with each checkpoint: the error that it dies of, or how it behaves.

    python -m zoo.bare_vllm FOLDER

FOLDER holds N.job files of LLM keywords, and gets N.json for each. vLLM is imported once, and each
model is loaded in a fork of this process.
"""

import json
import os
import sys
from pathlib import Path

from quantcheck._runner.crash import root_error

# It brings the kernels that a processor may lack, and hooks nothing until it is asked to.
EXTENSION = "quantcheck._engines.vllm.extension.WorkerExtension"


def observe(keywords):
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**27}
    llm = LLM(enforce_eager=True, worker_extension_cls=EXTENSION, **limits, **keywords)
    scored = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    ids = list(range(1000, 1048))
    (output,) = llm.generate([{"prompt_token_ids": ids}], scored)
    one, forced = SamplingParams(max_tokens=1), SamplingParams(max_tokens=3, allowed_token_ids=[7])
    return {
        "logprobs": [
            logprobs[n].logprob
            for n, logprobs in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        ],
        "the chat prompt": llm.chat([{"role": "user", "content": "Hi"}], one)[0].prompt_token_ids,
        "a long prompt": len(llm.generate("word " * 900, one)[0].prompt_token_ids),
        "stopping": llm.generate("Hi", forced)[0].outputs[0].finish_reason,
        "sampling defaults": llm.model_config.get_diff_sampling_param(),
    }


def main():
    import vllm.entrypoints.llm
    import vllm.v1.worker.cpu_worker  # noqa: F401

    for job in sorted(Path(sys.argv[1]).glob("*.job")):
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                job.with_suffix(".json").write_text(json.dumps({"error": f"wait status {status}"}))
            continue
        try:
            seen = observe(json.loads(job.read_text()))
        except Exception as error:
            seen = {"error": root_error(error)}
        job.with_suffix(".json").write_text(json.dumps(seen))
        # Through the interpreter's own exit, which ends vLLM's workers.
        return


if __name__ == "__main__":
    main()
