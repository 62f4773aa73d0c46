"""Tile-level TIR: nodes, regions, tile operations and their effects."""

# Imported through the package first, which keeps TVM from replacing `sys.excepthook`.
from tilelang import tvm as tvm
