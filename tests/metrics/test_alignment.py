import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import ResidualMap, centred, find_residual_map, solve_rotation

sources = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


def random_rotation(size, source):
    return torch.linalg.qr(torch.randn(size, size, generator=source)).Q


def solved(embeddings, weights):
    """Solve from (reference, QUANT) embeddings and the (reference, QUANT) rows of a projection."""
    return find_residual_map(
        embeddings[1],
        embeddings[0],
        more_rows=lambda _: [weights],
        projection_errors=lambda basis: [error_and_gain(weights[1], basis(weights[0]))[0]],
    )


@given(sources, st.floats(0.25, 4))
def test_a_rotation_and_a_scale_are_recovered(source, scale):
    rotation = random_rotation(16, source)
    rows = torch.randn(64, 16, generator=source)
    found = solve_rotation(rows, rows @ rotation * scale).map
    torch.testing.assert_close(found.rotation, rotation, atol=1e-4, rtol=0)
    assert found.scale == pytest.approx(scale, rel=1e-4)


@pytest.mark.parametrize("lost", [1, 5])
@pytest.mark.parametrize("seed", range(4))
def test_what_the_rows_leave_open_is_solved_from_others(seed, lost):
    source = torch.Generator().manual_seed(seed)
    rotation, basis = (random_rotation(32, source) for _ in range(2))
    flat = torch.randn(200, 32 - lost, generator=source) @ basis[lost:]
    others = torch.randn(160, 32, generator=source)
    fit = solve_rotation(flat, (flat @ rotation).bfloat16())
    assert fit.open_from.shape == (32, lost)
    noisy = others @ rotation + 0.1 * torch.randn(160, 32, generator=source)
    torch.testing.assert_close(fit.completed(others, noisy).rotation, rotation, atol=0.05, rtol=0)


@given(sources)
def test_the_rotation_of_centred_embeddings_is_completed_from_the_projections(source):
    rotation = random_rotation(16, source)
    embedding, weight = torch.randn(2, 200, 16, generator=source)
    found, rows = solved((embedding, centred(embedding) @ rotation), (weight, weight @ rotation))
    torch.testing.assert_close(found.rotation, rotation, atol=1e-3, rtol=0)
    torch.testing.assert_close(found(rows), centred(embedding) @ rotation, atol=1e-3, rtol=0)


@given(sources)
def test_a_map_that_the_projections_contradict_is_not_taken(source):
    embedding, weight = torch.randn(2, 200, 16, generator=source)
    for damaged in (embedding @ random_rotation(16, source), 2 * embedding):
        found, rows = solved((embedding, damaged), (weight, weight))
        assert found == ResidualMap()
        assert rows is embedding
