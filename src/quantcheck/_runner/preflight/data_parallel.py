"""Data-parallel ranks as one group, since a single vLLM engine can't drive several replicas."""

from dataclasses import replace

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._lint.problems import Target
from quantcheck._lint.ranks import ParallelSizes
from quantcheck._lint.run import module_map_of
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Release


def as_one_group(
    checkpoint: Checkpoint, flags: EngineFlags, release: Release, *, on_gpu: bool
) -> tuple[EngineFlags, list[str]]:
    """Return flags with no data parallelism that use the same ranks, and what to say of that.

    vLLM splits experts over data- and tensor-parallel ranks alike, so one tensor-parallel group of
    them all splits them the same way. Where attention can't be split that far, some of the ranks
    become pipeline stages.
    """
    asked, one = flags.data_parallel_size, flags.without(roles.DATA_PARALLEL)
    if asked == 1:
        return one, []
    named = f"--data-parallel-size {asked}"
    if not checkpoint.has_experts:
        return one, [f"{named} serves equal replicas of a dense model, and one of them ran."]
    module_map = module_map_of(checkpoint, None, trusts_code=flags.trusts_code)
    sizes = ParallelSizes(module_map, Target(release, on_gpu, one))
    own, replicas = flags.tensor_parallel_size or 1, flags.replicas_here
    by_expert = bool(flags.enable_expert_parallel)
    working = (
        count
        for count in range(replicas, 1, -1)
        if replicas % count == 0 and sizes.row(own * count, by_expert).works
    )
    joined = next(working, 1)
    ranks, stages = own * joined, (flags.pipeline_parallel_size or 1) * replicas // joined
    kind = "expert" if by_expert else "tensor"
    staged = f", in {stages} pipeline stages" if stages > 1 else ""
    split = "as in a server" if joined == asked else f"over {ranks} ranks, and not {own * asked}"
    notice = (
        f"{named} ran as one {kind}-parallel group of size {ranks}{staged}. Its experts were split "
        f"{split}. The exchange of tokens between replicas did not run: check a server for that."
    )
    return replace(one, tensor_parallel_size=ranks, pipeline_parallel_size=stages), [notice]
