"""Prints lowered kernels as PTODSL."""
