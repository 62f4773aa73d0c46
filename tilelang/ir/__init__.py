"""Tile-level TIR: nodes, regions, tile operations and their effects."""
