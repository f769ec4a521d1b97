"""CPU and CUDA building blocks for optimizers and compressed communication in PyTorch."""

# PyTorch comes first so that the kernels share its OpenMP runtime.
import torch  # noqa: F401

from cuda_tools import checks, rules
from cuda_tools.backends import FallbackWarning, cpu_backend, cpu_backends, use_cpu_backend
from cuda_tools.codec4 import decode4, encode4
from cuda_tools.codec8 import decode8, encode8
from cuda_tools.formats import BlockSparseRows, Coded4, Coded8, DenseRows, entries_per_row
from cuda_tools.linalg import eigh, spd_inverse
from cuda_tools.matmul import has_tensor_cores, matmul, mm_is_fastest
from cuda_tools.message_format import Codec, Sender, Slot, residual_values
from cuda_tools.messages import decode_messages, encode_messages
from cuda_tools.micro_adam import micro_adam_step
from cuda_tools.micro_adam_format import MicroAdamSettings
from cuda_tools.optim import checkpoint, sharding
from cuda_tools.optim.balance import balance
from cuda_tools.optim.base import CheckedOptimizer, SavedState
from cuda_tools.optim.checkpoint import CheckpointError
from cuda_tools.optim.non_finite import NonFiniteGradientWarning, NonFiniteReport
from cuda_tools.optim.per_parameter import KernelOptimizer, Work
from cuda_tools.optim.ranks import Ranks
from cuda_tools.optim.replicas import DDPWatch
from cuda_tools.packed import kalman_update, packed_downdate, packed_matvec
from cuda_tools.packed_format import (
    KalmanSettings,
    PackedSymmetric,
    triangle_length,
)
from cuda_tools.patch_gram import Patches, add_patch_gram
from cuda_tools.reference.rounding import mix64
from cuda_tools.reference.window import refactor, solve_factored
from cuda_tools.rule_format import RuleSettings, rule_state_specs
from cuda_tools.rule_step import read_rule_state, rule_step, write_rule_state
from cuda_tools.sparse_rows import block_topk, gather_rows, scatter_rows
from cuda_tools.state import (
    Item,
    State,
    TensorSpec,
    allocate_state,
    allocate_tensors,
    bytes_by_part,
    move_state,
)
from cuda_tools.threads import map_on_threads
from cuda_tools.triangles import pack_triangle, unpack_triangle
from cuda_tools.window import add_rows, descend_rows, push_row, row_dots, slide_factor
from cuda_tools.window_format import DescentSettings, Move, Piece, Window

__all__ = [
    "BlockSparseRows",
    "CheckedOptimizer",
    "CheckpointError",
    "Codec",
    "Coded4",
    "Coded8",
    "DDPWatch",
    "DenseRows",
    "DescentSettings",
    "FallbackWarning",
    "Item",
    "KalmanSettings",
    "KernelOptimizer",
    "MicroAdamSettings",
    "Move",
    "NonFiniteGradientWarning",
    "NonFiniteReport",
    "PackedSymmetric",
    "Patches",
    "Piece",
    "Ranks",
    "RuleSettings",
    "SavedState",
    "Sender",
    "Slot",
    "State",
    "TensorSpec",
    "Window",
    "Work",
    "add_patch_gram",
    "add_rows",
    "allocate_state",
    "allocate_tensors",
    "balance",
    "block_topk",
    "bytes_by_part",
    "checkpoint",
    "checks",
    "cpu_backend",
    "cpu_backends",
    "decode4",
    "decode8",
    "decode_messages",
    "descend_rows",
    "eigh",
    "encode4",
    "encode8",
    "encode_messages",
    "entries_per_row",
    "gather_rows",
    "has_tensor_cores",
    "kalman_update",
    "map_on_threads",
    "matmul",
    "micro_adam_step",
    "mix64",
    "mm_is_fastest",
    "move_state",
    "pack_triangle",
    "packed_downdate",
    "packed_matvec",
    "push_row",
    "read_rule_state",
    "refactor",
    "residual_values",
    "row_dots",
    "rule_state_specs",
    "rule_step",
    "rules",
    "scatter_rows",
    "sharding",
    "slide_factor",
    "solve_factored",
    "spd_inverse",
    "triangle_length",
    "unpack_triangle",
    "use_cpu_backend",
    "write_rule_state",
]
