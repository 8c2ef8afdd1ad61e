"""quantcheck's child process, which also writes vLLM's settings and requests to NOTED_REQUESTS."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path


def note(value):
    with open(os.environ["NOTED_REQUESTS"], "a") as file:
        print(json.dumps(value), file=file)


def main():
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    from quantcheck._engines.vllm_engine import engine
    from quantcheck._measure import child

    arguments, run = engine.EngineArgs, engine.VllmEngine.run
    engine.EngineArgs = lambda **settings: note(settings) or arguments(**settings)
    engine.VllmEngine.run = lambda it, requests, on_step: (
        note(list(map(asdict, requests))) or run(it, requests, on_step)
    )
    child.main(Path(sys.argv[1]))


if __name__ == "__main__":
    main()
