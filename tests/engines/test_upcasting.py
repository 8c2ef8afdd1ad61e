import pytest
import torch

from quantcheck._engines.upcasting import upcast_linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_upcast_linear_is_the_exact_product_rounded_once(dtype):
    torch.manual_seed(0)
    rows, weight, bias = (
        torch.randn(*shape).to(dtype) for shape in ((2, 5, 512), (2500, 512), (2500,))
    )
    exact = rows.double() @ weight.double().T + bias.double()
    upcast = upcast_linear(rows, weight, bias)
    assert upcast.dtype == dtype
    torch.testing.assert_close(upcast.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_float16_still_overflows():
    large = torch.full((4, 4), 200.0, dtype=torch.float16)
    assert upcast_linear(large, large, None).isinf().all()
