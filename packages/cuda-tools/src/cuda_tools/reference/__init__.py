"""Plain-PyTorch definitions of the kernels: the oracle in tests, and the path for other devices."""
