"""Random numbers. Each thread draws from its own stream of Philox4x32-10, the words that cuRAND gives."""

from __future__ import annotations

import math
from typing import Any

from tilelang.ir import nodes as ir
from tilelang.ir.nodes import Expr
from tilelang.language import math_op
from tilelang.language.allocate import alloc_local
from tilelang.language.builder import current, refuse

_SEED, _STREAM, _START, _DRAWN = range(4)


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = "curandStatePhilox4_32_10_t") -> None:
    """Start stream `seq` of `seed` at word `off`. By default `seq` is the thread's number in the grid."""
    builder = current()
    kernel = builder.kernel("T.rng_init")
    if generator != "curandStatePhilox4_32_10_t":
        raise refuse(f"The generator {generator!r} is not supported", "Leave out `generator` to get Philox.")
    if seq is None:
        block = ir.flatten([ir.cast(index, "int64") for index in kernel.block_vars[::-1]], kernel.grid[::-1])
        seq = block * kernel.threads + kernel.thread_var
    builder.name_hints = ["random_state"]
    builder.random_state = state, words = builder.random_state or (alloc_local(4, "uint64"), alloc_local(1, "uint32x4"))
    state[_SEED], state[_STREAM], state[_START], state[_DRAWN] = seed, seq, off, 0
    builder.emit(ir.store(words.var, [0], _block(state)))


def _block(state: Any) -> Expr:
    """The next four words. They are counted from the start, so that unrolled code knows when it needs more."""
    seed, stream, start, drawn = (ir.load(state.var, [field]) for field in range(4))
    return ir.pure("philox_words", [seed, stream, start + drawn], "uint32x4")


def rng_rand() -> Expr:
    """The next 32 random bits."""
    builder = current()
    if builder.random_state is None:
        raise refuse("Random numbers need T.rng_init first")
    state, words = builder.random_state
    drawn, block = ir.load(state.var, [_DRAWN]), ir.load(words.var, [0])
    word = builder.snapshot(ir.pure("philox", [block, drawn], "uint32"), "random")
    state[_DRAWN] = state[_DRAWN] + 1
    is_used_up = ir.equals(drawn & ir.const(3, "uint64"), ir.const(0, "uint64"))
    builder.emit(ir.store(words.var, [0], ir.choose(is_used_up, _block(state), block)))
    return word


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Expr:
    """The next float of 32 or 64 bits: "uniform" in (0, 1], or standard "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise refuse(f"Unknown bit={bit!r} or dist={dist!r}", 'Use 32 or 64, and "uniform" or "normal".')
    dtype = f"float{bit}"
    if dist == "normal":
        radius = math_op.sqrt(math_op.log(rng_rand_float(bit)) * -2)
        return radius * math_op.sin(rng_rand_float(bit) * ir.const(math.tau, dtype))
    bits, scale = rng_rand(), 2.0**-32
    if bit == 64:
        bits, scale = ir.cast(bits, "uint64") ^ ir.cast(rng_rand(), "uint64") << ir.const(21, "uint64"), 2.0**-53
    return ir.cast(bits, dtype) * ir.const(scale, dtype) + ir.const(scale / 2, dtype)
