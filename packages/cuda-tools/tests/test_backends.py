import os
import subprocess
import sys
import warnings

import pytest
import torch

import cuda_tools as ct
from cuda_tools import __main__ as report
from cuda_tools import _core, backends
from support.data import assert_same


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_environment_forces_a_level():
    code = "import cuda_tools; print(cuda_tools.cpu_backend())"
    assert python(code, CUDA_TOOLS_CPU="baseline").stdout.strip() == "baseline"
    assert "CUDA_TOOLS_CPU is 'sse9'" in python(code, CUDA_TOOLS_CPU="sse9").stderr


def test_the_best_level_is_the_one_that_pytorch_finds():
    level = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert ct.cpu_backends()[0] == (level or "baseline")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_use_pytorchs_threads():
    code = """
import os, re, cuda_tools, torch
torch.set_num_threads(3)
x = torch.ones(1 << 22) + 1
before = len(os.listdir("/proc/self/task"))
cuda_tools.encode4(x)
runtimes = set(re.findall("/.*/lib[gi]?omp.*", open("/proc/self/maps").read()))
print(len(os.listdir("/proc/self/task")) - before, len(runtimes))
"""
    assert python(code).stdout.split() == ["0", "1"]


def test_a_device_without_kernels_uses_the_reference_and_warns_once():
    backends._warn_of_fallback.cache_clear()
    x = torch.empty(1000, device="meta")
    with pytest.warns(ct.FallbackWarning, match="no kernels for meta"):
        assert ct.decode4(ct.encode4(x)).shape == x.shape
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ct.block_topk(x, 0.01).values.shape == (10,)


def test_the_report_passes(capsys):
    assert report.main() == 0
    assert "cpu (baseline): " in capsys.readouterr().out


def test_the_report_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(_core, "scatter_rows", lambda *_: None)
    assert report.main() == 1
    assert "MISMATCH in scatter_rows" in capsys.readouterr().out


@pytest.mark.gpu
class TestOnGpu:
    def test_kernels_run_on_the_current_stream(self):
        source = torch.randn(100000, device="cuda")
        expected, x = ct.encode4(source).codes, torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            actual = ct.encode4(x.copy_(source)).codes
        torch.cuda.synchronize()
        assert_same(actual, expected)

    def test_a_build_without_cuda_falls_back_to_the_references(self, monkeypatch):
        backends._warn_of_fallback.cache_clear()
        monkeypatch.setattr(_core, "CUDA_VERSION", "")
        cases, gpu = report.selfcheck.CASES.values(), torch.device("cuda")
        with pytest.warns(ct.FallbackWarning, match="nvcc"):
            assert not any(report.selfcheck.mismatch(case, gpu) for case in cases)
