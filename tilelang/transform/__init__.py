"""Passes that do not depend on a target."""

from tilelang.config import PassConfigKey

__all__ = ["PassConfigKey"]
