"""Gaussian processes, and the kernel oracle over them."""
