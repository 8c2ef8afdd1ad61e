"""vLLM's int8 product on a CPU, as quantcheck runs it, against the same sum in float64."""

import pytest
import torch


@pytest.mark.parametrize("rows", [1, 64])
def test_codes_of_any_size_are_summed_exactly(rows):
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("there is no CPU build of vLLM on a machine with a GPU")
    current_platform.import_kernels()
    from quantcheck._engines.vllm_engine import int8_sums

    seed = torch.Generator().manual_seed(rows)
    weight, codes = (
        torch.randint(-128, 128, (n, 192), generator=seed, dtype=torch.int8) for n in (96, rows)
    )
    scales, ones = torch.rand(96, 1, generator=seed), torch.ones(rows, 1)
    handler = int8_sums._create(weight.t(), scales, torch.bfloat16, True, False, 1)
    out = torch.empty(rows, 96, dtype=torch.bfloat16)
    int8_sums._multiply(handler, codes, out, ones, None, None, None)
    meant = codes.double() @ (weight.double() * scales).T
    torch.testing.assert_close(out.double(), meant, rtol=0.01, atol=1e-3)
