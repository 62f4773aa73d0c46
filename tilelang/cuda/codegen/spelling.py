"""C++ spellings of types, names and text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tilelang.errors import UnsupportedError
from tilelang.ir import dtypes

_TYPES = {
    "bool": "bool", "int32": "int", "float32": "float", "float64": "double", "float16": "tl::half",
    "bfloat16": "tl::bfloat16", "float8_e4m3fn": "tl::float8_e4m3", "float8_e4m3": "tl::float8_e4m3",
    "float8_e5m2": "tl::float8_e5m2", "float8_e8m0fnu": "tl::float8_e8m0", "float4_e2m1fn": "tl::float4_e2m1",
    "int4": "tl::signed4", "uint4": "tl::unsigned4",
    **{name: f"{name}_t" for name in ("int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64")},
}  # fmt: skip
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile
    wchar_t while xor xor_eq tl main threadIdx blockIdx blockDim gridDim warpSize assert errno linux unix i386 offsetof
    NULL NAN INFINITY EOF""".split()
)


def c_type(dtype: str) -> str:
    if dtypes.lanes(dtype) > 1 and dtypes.bits(dtypes.scalar(dtype)) >= 8:
        return f"tl::Vector<{c_type(dtypes.scalar(dtype))}, {dtypes.lanes(dtype)}>"
    if dtype not in _TYPES:
        raise UnsupportedError(f"The CUDA back end does not support {dtype}")
    return _TYPES[dtype]


def c_string(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in text.encode())
    return '"' + "".join(plain) + '"'


class Names(dict[Any, str]):
    """Each variable's C++ identifier, as close to the user's name as it can be."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken | _RESERVED
        self._scopes: list[list[str]] = [[]]

    def fresh(self, wanted: str) -> str:
        """A name that stays taken to the end."""
        stem = re.sub(r"_+", "_", re.sub(r"[^A-Za-z0-9_]", "u", wanted)).strip("_") or "x"
        # Types end in _t, and macros of the CUDA and C headers have these prefixes.
        if stem[0].isdigit() or re.match(r"(TL|CU|CUDA|CUDART|NV|FLT|DBL|FP|M|U?INT\d*)_[A-Z0-9]|.*_t$", stem):
            stem = f"v_{stem}_"
        name, number = stem, 0
        while name in self.taken:
            number += 1
            name = f"{stem.rstrip('_')}_{number}"
        self.taken.add(name)
        return name

    def define(self, var: Any) -> str:
        self[var] = name = self.fresh(var.name)
        self._scopes[-1].append(name)
        return name

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append([])
        yield
        self.taken.difference_update(self._scopes.pop())
