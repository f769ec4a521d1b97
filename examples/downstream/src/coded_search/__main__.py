"""Encode in Python, score in C++, and compare with cuda-tools' decoder."""

import torch

import cuda_tools
from coded_search import scores

table = torch.randn(1000, 96)
rows, query = cuda_tools.encode8(table), table[42]
found = scores(rows, query)
torch.testing.assert_close(found, cuda_tools.decode8(rows) @ query, rtol=0, atol=1e-3)
print(f"Row {found.argmax()} is the closest to row 42")
