"""CPU and CUDA building blocks for compressed optimizer state, over PyTorch tensors."""

# PyTorch comes first so that the kernels share its OpenMP runtime.
import torch  # noqa: F401

from cuda_tools.backends import FallbackWarning, cpu_backend, cpu_backends, use_cpu_backend
from cuda_tools.codec4 import decode4, encode4
from cuda_tools.formats import BlockSparseRows, Coded4
from cuda_tools.micro_adam import micro_adam_step
from cuda_tools.micro_adam_format import MicroAdamSettings
from cuda_tools.optim.base import KernelOptimizer, Work
from cuda_tools.optim.checkpoint import CheckpointError
from cuda_tools.optim.non_finite import NonFiniteGradientWarning
from cuda_tools.sparse_rows import block_topk, gather_rows, scatter_rows
from cuda_tools.state import Item, State, TensorSpec, allocate_state

__all__ = [
    "BlockSparseRows",
    "CheckpointError",
    "Coded4",
    "FallbackWarning",
    "Item",
    "KernelOptimizer",
    "MicroAdamSettings",
    "NonFiniteGradientWarning",
    "State",
    "TensorSpec",
    "Work",
    "allocate_state",
    "block_topk",
    "cpu_backend",
    "cpu_backends",
    "decode4",
    "encode4",
    "gather_rows",
    "micro_adam_step",
    "scatter_rows",
    "use_cpu_backend",
]
