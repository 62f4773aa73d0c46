"""The Ascend passes. `tilelang.ascend.backend.PASSES` gives their order."""
