"""K-FAC: preconditioning each layer's gradient with two small factors, on one rank or many."""

from kfac_dist.decomposition import DecompositionWarning
from kfac_dist.options import DistributedStrategy
from kfac_dist.preconditioner import KFACPreconditioner
from kfac_dist.scheduler import KFACParamScheduler

__all__ = [
    "DecompositionWarning",
    "DistributedStrategy",
    "KFACParamScheduler",
    "KFACPreconditioner",
]
