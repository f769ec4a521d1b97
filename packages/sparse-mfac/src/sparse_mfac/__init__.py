"""M-FAC: preconditioning with the inverse Fisher matrix of the last m gradients."""

from sparse_mfac.inverse_fisher import InverseFisher
from sparse_mfac.mfac import DenseMFAC, SparseMFAC

__all__ = ["DenseMFAC", "InverseFisher", "SparseMFAC"]
