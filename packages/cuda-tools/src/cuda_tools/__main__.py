"""Print the build and the devices, and check each kernel against its reference on each."""

import importlib.metadata
import sys

import torch

import cuda_tools
from cuda_tools import _core, selfcheck


def _check(label: str, device: torch.device) -> bool:
    found = {name: selfcheck.mismatch(case, device) for name, case in selfcheck.CASES.items()}
    failures = {name: problem for name, problem in found.items() if problem}
    print(f"{label}: {len(found) - len(failures)} of {len(found)} kernels match their references")
    for name, problem in failures.items():
        print(f"  MISMATCH in {name}, {problem}")
    return not failures


def main() -> int:
    cuda = f"{_core.CUDA_VERSION}, for {_core.CUDA_ARCHITECTURES}" if _core.CUDA_VERSION else "no"
    print(f"cuda-tools {importlib.metadata.version('cuda-tools')}, built with {_core.COMPILER}")
    print(f"CUDA kernels: {cuda}")
    print(f"PyTorch {torch.__version__}, with {torch.cuda.device_count()} CUDA devices")
    print(f"CPU level: {cuda_tools.cpu_backend()}, {torch.get_num_threads()} threads\n")
    passed = []
    for backend in _core.cpu_backends():
        with cuda_tools.use_cpu_backend(backend):
            passed.append(_check(f"cpu ({backend})", torch.device("cpu")))
    for index in range(torch.cuda.device_count() if _core.CUDA_VERSION else 0):
        label = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        passed.append(_check(label, torch.device("cuda", index)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
