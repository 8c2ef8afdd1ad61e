"""Ten times the experts."""

import os

from benchmark.bare import bare_cost, note_requests
from benchmark.timing import command_cost, growth, table
from zoo import short, tiny
from zoo.editing import Copy

TITLE = "More experts"
FEW, MANY = 24, 240
SHAPE = {"hidden_size": 512, "moe_intermediate_size": 256, "vocab_size": 512}


def section(scratch, _):
    few, many = (_compare(scratch / str(experts), experts) for experts in (FEW, MANY))
    return [
        f"`compare` with an empty cache on three short prompts, once each, on four random layers "
        f"with {FEW} and {MANY} experts each and their W8A8 copies. Memory is the largest "
        "process's, less the reference's weights. It counts the pages of files that are mapped. "
        "The last column is the same figure for the same requests in bare vLLM.",
        "",
        *table(
            ("Weights, MiB", "Seconds", "Peak MiB beyond them", "...in bare vLLM"),
            [map(growth, few, many)],
        ),
    ]


def _compare(folder, experts):
    model = tiny.build(
        "qwen3_moe", folder / "model", tiny.byte_tokenizer(), num_experts=experts, **SHAPE
    )
    copy = Copy(model)
    weights = sum(tensor.nbytes for tensor in copy.tensors.values()) / 2**20
    copy.in_int8(r".*_proj")
    argv = (*short.flags(folder), *tiny.ANY_LOSS, "--config", os.devnull)
    argv = ("compare", model, copy.save(folder / "w8a8"), *argv)
    spent = command_cost(*argv)
    bare = max(bare_cost(note).mebibytes for note in note_requests(folder, argv))
    return weights, spent.seconds, spent.mebibytes - weights, bare - weights
