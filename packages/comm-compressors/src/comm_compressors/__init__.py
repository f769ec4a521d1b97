"""Compressed gradient exchange for DDP and FSDP2, and centralized and gossip optimizers."""

from comm_compressors.centralized import DGC, EFSignSGD, SignSGD
from comm_compressors.codes import QSGD, Half, RandomK, Sign, TopK
from comm_compressors.compressor import Compressor, Key, Message
from comm_compressors.ddp import compress_ddp
from comm_compressors.decentralized import DCD, DPSGD, ECD, Choco, DeepSqueeze
from comm_compressors.fsdp import compress_fsdp
from comm_compressors.handle import Handle
from comm_compressors.low_rank import LowRank
from comm_compressors.topology import from_edges, mixing_matrices, spectral_gap

__all__ = [
    "DCD",
    "DGC",
    "DPSGD",
    "ECD",
    "QSGD",
    "Choco",
    "Compressor",
    "DeepSqueeze",
    "EFSignSGD",
    "Half",
    "Handle",
    "Key",
    "LowRank",
    "Message",
    "RandomK",
    "Sign",
    "SignSGD",
    "TopK",
    "compress_ddp",
    "compress_fsdp",
    "from_edges",
    "mixing_matrices",
    "spectral_gap",
]
