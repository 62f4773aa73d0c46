"""Kernels here have one launcher and no adapters. Programs import these names to ask which a kernel has."""
