"""vLLM's int8 product on a CPU, as quantcheck runs it, against the same sum in float64."""

import pytest
import torch


@pytest.mark.parametrize("is_emulated", [False, True], ids=["as chosen here", "emulated"])
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("is_shifted", [False, True], ids=["symmetric", "with zero points"])
@pytest.mark.parametrize("rows", [1, 64])
def test_codes_of_any_size_are_summed_exactly(
    rows, is_shifted, is_dynamic, is_emulated, monkeypatch
):
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("there is no CPU build of vLLM on a machine with a GPU")
    current_platform.import_kernels()
    from quantcheck._engines.vllm.cpu import int8_sums

    if is_emulated:
        monkeypatch.setattr(int8_sums, "saturates", lambda: True)
    seed, each = torch.Generator().manual_seed(rows), (rows if is_dynamic else 1, 1)
    weight, codes = (
        torch.randint(-128, 128, (n, 192), generator=seed, dtype=torch.int8) for n in (96, rows)
    )
    scales, steps = torch.rand(96, 1, generator=seed), torch.rand(each, generator=seed)
    zeros = torch.randint(-128, 128, each, generator=seed, dtype=torch.int32) * is_shifted
    bias = 1000 * torch.randn(96, generator=seed).bfloat16()
    handler = int8_sums._create(weight.t(), scales, torch.bfloat16, is_dynamic, is_shifted, 1)
    out = torch.empty(rows, handler.n, dtype=torch.bfloat16)
    shift = (zeros, (weight.sum(1, keepdim=True) * scales).T) if is_shifted else (None, None)
    int8_sums._multiply(handler, codes, out, steps, *shift, bias)
    exact = ((codes.double() - zeros) * steps) @ (weight.double() * scales).T + bias
    torch.testing.assert_close(out.double(), exact, rtol=0.01, atol=0.05)
