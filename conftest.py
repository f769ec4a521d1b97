"""The back ends that tests run on."""

import pytest
import torch

import cuda_tools

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def serve(backend):
    if backend == "gpu":
        yield torch.device("cuda", 0)
    elif backend in cuda_tools.cpu_backends():
        with cuda_tools.use_cpu_backend(backend):
            yield torch.device("cpu")
    else:
        pytest.skip(f"this machine or build has no {backend} back end")


@pytest.fixture(params=["avx512", "avx2", "baseline", "emulated", GPU])
def device(request):
    """A device, with each native back end in turn serving it."""
    yield from serve(request.param)


@pytest.fixture(params=[cuda_tools.cpu_backend(), GPU])
def real_device(request):
    """The back ends that users get, for tests of the code above the kernels."""
    yield from serve(request.param)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["f32", "bf16", "f16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
