"""CPU and CUDA building blocks for compressed optimizer state, over PyTorch tensors."""

# PyTorch comes first so that the kernels share its OpenMP runtime.
import torch  # noqa: F401

from cuda_tools import checks, rules
from cuda_tools.backends import FallbackWarning, cpu_backend, cpu_backends, use_cpu_backend
from cuda_tools.codec4 import decode4, encode4
from cuda_tools.codec8 import decode8, encode8
from cuda_tools.formats import BlockSparseRows, Coded4, Coded8
from cuda_tools.matmul import matmul
from cuda_tools.micro_adam import micro_adam_step
from cuda_tools.micro_adam_format import MicroAdamSettings
from cuda_tools.optim import sharding
from cuda_tools.optim.base import KernelOptimizer, Work
from cuda_tools.optim.checkpoint import CheckpointError
from cuda_tools.optim.non_finite import NonFiniteGradientWarning
from cuda_tools.rule_format import RuleSettings, rule_state_specs
from cuda_tools.rule_step import read_rule_state, rule_step, write_rule_state
from cuda_tools.sparse_rows import block_topk, gather_rows, scatter_rows
from cuda_tools.state import Item, State, TensorSpec, allocate_state

__all__ = [
    "BlockSparseRows",
    "CheckpointError",
    "Coded4",
    "Coded8",
    "FallbackWarning",
    "Item",
    "KernelOptimizer",
    "MicroAdamSettings",
    "NonFiniteGradientWarning",
    "RuleSettings",
    "State",
    "TensorSpec",
    "Work",
    "allocate_state",
    "block_topk",
    "checks",
    "cpu_backend",
    "cpu_backends",
    "decode4",
    "decode8",
    "encode4",
    "encode8",
    "gather_rows",
    "matmul",
    "micro_adam_step",
    "read_rule_state",
    "rule_state_specs",
    "rule_step",
    "rules",
    "scatter_rows",
    "sharding",
    "use_cpu_backend",
    "write_rule_state",
]
