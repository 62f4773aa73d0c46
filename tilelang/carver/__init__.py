"""Facts about the GPU, at the paths from which TileLang programs import them."""

from tilelang.carver import arch

__all__ = ["arch"]
