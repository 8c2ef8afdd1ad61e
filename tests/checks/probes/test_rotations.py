"""llm-compressor's rotations, on a tiny model. The zoo has them on a trained one."""

import pytest

from zoo import store, tiny
from zoo.command import defects, finding, places, skipped

pytestmark = pytest.mark.engine

PLAIN, IN_BLOCKS = "spin:R1,R2:hadamard", "spin:R1,R2:hadamard:32"
ONLINE = ["spin:R1,R2,R4:hadamard:32", "quip:v,u:random-hadamard"]
IN_ATTENTION = "spin:R3:hadamard:32"


@pytest.fixture(scope="module")
def rotated(tiny_model, tmp_path_factory):
    folder, recipes = tmp_path_factory.mktemp("rotated"), [PLAIN, IN_BLOCKS, *ONLINE, IN_ATTENTION]
    return store.quantize(
        tiny_model(), {recipe: folder / str(n) for n, recipe in enumerate(recipes)}
    )


@pytest.mark.parametrize("recipe", [PLAIN, IN_BLOCKS])
def test_the_direction_that_centred_embeddings_leave_open_is_solved(
    compare_here, tiny_model, rotated, changed, recipe
):
    module = "model.layers.2.mlp.up_proj"
    healthy = compare_here(tiny_model(), rotated[recipe])
    assert (defects(healthy), skipped(healthy)) == ([], []), healthy["stdout"]
    broken = changed(rotated[recipe], lambda copy: copy.multiply(module, 1.5))
    assert places(compare_here(tiny_model(), broken)) == [module]


@pytest.mark.parametrize("recipe", ONLINE)
@pytest.mark.long
def test_rotations_that_run_beside_a_projection_are_healthy_in_vllm(
    run, tiny_model, rotated, recipe
):
    report = run(rotated[recipe], *tiny.ANY_LOSS, reference=tiny_model())
    assert (defects(report), skipped(report)) == ([], []), report["stdout"]


def test_a_rotation_inside_attention_is_foretold_not_to_load(run, tiny_model, rotated):
    report = run(rotated[IN_ATTENTION], "--allow", "config-rejected", reference=tiny_model())
    assert "R3" in finding(report, "config-rejected")["fix"]
    assert "R3_" in finding(report, "engine-crash")["message"]
