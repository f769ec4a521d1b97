import sys

import pytest
import torch

import cuda_tools as ct

ARRANGEMENTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
}


@pytest.mark.parametrize(
    "sizes", [(3, 4, 5), (0, 4, 5), (3, 0, 5), (700, 301, 64), (64, 701, 300)], ids=str
)
@pytest.mark.parametrize("first", ARRANGEMENTS)
@pytest.mark.parametrize("second", ARRANGEMENTS)
def test_it_equals_mm(real_device, sizes, first, second, monkeypatch):
    monkeypatch.setattr(
        sys.modules["cuda_tools.matmul"], "_ONEDNN_PAYS", torch.backends.mkldnn.is_available()
    )
    a = ARRANGEMENTS[first](torch.randn(sizes[:2], device=real_device, requires_grad=True))
    b = ARRANGEMENTS[second](torch.randn(sizes[1:], device=real_device))
    with torch.autocast(real_device.type):
        product = ct.matmul(a, b)
    assert product.is_contiguous()
    assert not product.requires_grad
    torch.testing.assert_close(product, torch.mm(a.double(), b.double()).float(), rtol=0, atol=2e-4)


def test_other_dtypes_and_bad_shapes_behave_as_in_mm():
    a = torch.randn(300, 300, dtype=torch.float64)
    assert torch.equal(ct.matmul(a, a), torch.mm(a, a))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ct.matmul(a.float(), a[1:].float())
