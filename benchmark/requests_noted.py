"""quantcheck's child process, which also writes vLLM's settings and requests to NOTED_REQUESTS.

To NOTED_READS go the tensors that it reads beside the engine's load, in a dense model.
"""

import json
import os


def note(value, where="NOTED_REQUESTS"):
    with open(os.environ[where], "a") as file:
        print(json.dumps(value), file=file)


def as_json(request):
    return {
        "token_ids": request.token_ids,
        "max_tokens": request.max_tokens,
        "sampling": request.sampling and request.sampling.model_dump(),
        "ignore_eos": request.ignore_eos,
    }


def main():
    from quantcheck._checks.probes import from_files
    from quantcheck._engines.vllm import engine
    from quantcheck._runner import child

    arguments, run = engine.EngineArgs, engine.VllmEngine.run
    engine.EngineArgs = lambda **settings: note(settings) or arguments(**settings)
    engine.VllmEngine.run = lambda self, requests, on_step: (
        note(list(map(as_json, requests))) or run(self, requests, on_step)
    )
    read = from_files.read_projection
    from_files.read_projection = lambda module, tensors, *rest: (
        note([(str(tensor.file), tensor.bytes) for tensor in tensors.values()], "NOTED_READS")
        or read(module, tensors, *rest)
    )
    child.main()


if __name__ == "__main__":
    main()
