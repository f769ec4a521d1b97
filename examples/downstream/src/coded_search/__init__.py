"""Search in rows that are kept in a quarter of their size."""

import torch

import cuda_tools
from coded_search import _scores


def scores(rows: cuda_tools.Coded8, query: torch.Tensor) -> torch.Tensor:
    """Return each row's dot product with the query."""
    out = torch.empty(len(rows.codes))
    _scores.scores(rows.codes, rows.scales, query, out)
    return out
