"""Integer helpers for sizes."""

from __future__ import annotations

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """The quotient rounded up, of ints or of run-time sizes."""
    return -(-a // b) if isinstance(a, int) and isinstance(b, int) else (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    return 1 << max(int(x) - 1, 0).bit_length()
