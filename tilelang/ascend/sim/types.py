"""The types of traced values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

REGISTER_BYTES = 256


@dataclass(frozen=True)
class ScalarType:
    name: str
    kind: str
    """"int", "float", or "packed" for the types that exist only in memory."""
    numpy: Any

    @property
    def size(self) -> int:
        return np.dtype(self.numpy).itemsize

    def convert(self, value: Any) -> Any:
        """The run-time form of a number: a wrapped Python int or a NumPy float."""
        if self.kind == "float":
            return self.numpy(value)
        if self.name == "i1":
            return int(value) & 1
        span = 1 << 8 * self.size
        low = 0 if self.name.startswith("ui") else -span // 2
        return (int(value) - low) % span + low

    def __call__(self, value: Any) -> Any:
        from tilelang.ascend.sim.scalar_ops import const

        return const(value, dtype=self)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class PointerType:
    element: ScalarType
    space: str

    def __str__(self) -> str:
        return f'ptr({self.element}, "{self.space}")'


@dataclass(frozen=True)
class RegisterType:
    element: ScalarType

    def __str__(self) -> str:
        return f"a register of {self.element}"


@dataclass(frozen=True)
class MaskType:
    lanes: int

    def __str__(self) -> str:
        return f"a mask of {self.lanes} lanes"


SCALARS = {
    scalar.name: scalar
    for scalar in (
        ScalarType("f32", "float", np.float32),
        ScalarType("f16", "float", np.float16),
        ScalarType("bf16", "float", ml_dtypes.bfloat16),
        ScalarType("f8e4m3", "packed", ml_dtypes.float8_e4m3fn),
        ScalarType("f8e5m2", "packed", ml_dtypes.float8_e5m2),
        ScalarType("f8e8m0", "packed", np.uint8),
        ScalarType("f4e2m1x2", "packed", np.uint8),
        ScalarType("i1", "int", np.bool_),
        ScalarType("index", "int", np.int64),
        *(
            ScalarType(f"{prefix}{bits}", "int", np.dtype(f"{stored}{bits}").type)
            for prefix, stored in (("i", "int"), ("si", "int"), ("ui", "uint"))
            for bits in (8, 16, 32, 64)
        ),
    )
}
F32, F16, BF16, I1, I32, I64, INDEX = (SCALARS[name] for name in ("f32", "f16", "bf16", "i1", "i32", "i64", "index"))
