"""From a seed to a program, and from a program to a verdict."""

from __future__ import annotations

import contextlib
import linecache
import random
import warnings
from typing import Any

import numpy as np
import torch

import tilelang
from tilelang.errors import TileLangWarning

from . import threads  # noqa: F401 (It registers its steps.)
from .convolutions import convolution
from .operands import arranged_gemm
from .pipelines import pipeline_program
from .program import Program
from .reference import Inexact
from .steps import fill_shared_memory, mixed_program, tile_program
from .tilings import at_any_size, long_rows, plain_gemm

_SWITCHES = (
    "warp_specialized", "tma_lower", "wgmma", "gemm_overlap", "persistent", "multicast", "tma_store",
    "tile_forwarding", "shared_memory_reuse", "relay", "epilogue_overlap",
)  # fmt: skip
_MAX_SHARED_BYTES = 160 << 10  # The rest is left to the compiler.
FEATURES = {
    "cube and vector": "pto.section", "L0C to UB": "mte_l0c_ub", "UB to L1": "mte_ub_l1",
    "two vector cores": "vector_core", "row term": "row_term", "unrolled row": " in (0, 64",
    "late gemm": "last_k", "gather": "vconvert.gather", "scalar unit": "On the scalar unit", "while": "pto.while_",
    "relay": "beside the producer", "byte transpose": "transposed by ldmatrix", "byte exchange": "operand by shuffles",
    "reordered K": "K is reordered", "register operand": "`: computed in registers", "nibbles": "unpacked in pairs",
    "wgmma": "tl::wgmma", "mma.sync": "tl::mma(", "TMA load": "tl::tma_fetch", "multicast": "tl::tma_fetch<3",
    "TMA store": "tl::tma_store<", "persistent": "grid_blocks", "cp.async": "tl::move_async", "staging": "_staged",
    "borrowing": "parked", "split sum": "float> parts", "cluster tile": "own_total",
    "gathering producer": "gathered by", "other tile": "for the program", "hoisted reduction": "keeps its share",
    "extra stages": "shared memory is free", "im2col": "tl::tma_fetch_im2col",
    "late store": "store: made during", "early load": "loaded during the loop", "wide load": "_loaded",
    "loads by lanes": "_now = tl::shuffle(", "chain in turns": "take turns at the first",
    "chain": "_sent", "drawn tiles": "from a counter",
}  # fmt: skip
"""What the generated source shows of the paths that a case reached."""


def generate(seed: int, is_portable: bool = False) -> tuple[Program, dict[str, np.ndarray]]:
    """The seed's program and its expected tensors. Every third one is built around pipelined gemms."""
    rng, index_type = random.Random(seed), "int64" if seed % 7 == 3 else "int32"
    while True:
        if is_portable:
            program = Program(rng, rng.choice((4, 8, 12)), index_type, is_portable=True)
            (pipeline_program if seed % 3 == 0 else mixed_program if seed % 3 == 1 else tile_program)(program)
        elif seed % 24 == 14:
            program = Program(rng, rng.choice((128, 128, 256)), index_type)
            arranged_gemm(program)
        elif seed % 24 == 2:
            program = Program(rng, 256, index_type)
            pipeline_program(program, True)
        elif seed % 24 == 20:
            program = Program(rng, rng.choice((128, 256)), index_type)
            convolution(program)
        elif seed % 12 in (4, 10):
            program = Program(rng, rng.choice((128, 256)), index_type)
            (long_rows if seed % 24 == 10 else plain_gemm)(program)
        elif seed % 3 == 0:
            program = Program(rng, rng.choice((128, 128, 128, 256, 256, 384)), index_type)
            pipeline_program(program)
        else:
            program = Program(
                rng, rng.choice((1, 20, 32, 32, 48, 64, 64, 96, 128, 128, 128, 160, 256, 512)), index_type
            )
            tile_program(program)
        program.configs = {f"tl.disable_{switch}": True for switch in _SWITCHES if rng.random() < 0.06}
        if is_portable and seed % 4 == 0:
            program.configs["tl.enable_fast_math"] = True
        try:
            if program.shared_bytes <= _MAX_SHARED_BYTES:
                can_economise = not program.is_explicit and "tl.disable_shared_memory_reuse" not in program.configs
                if seed % 10 == 7 and can_economise and not is_portable:
                    fill_shared_memory(program)
                elif program.shared_bytes <= _MAX_SHARED_BYTES // 2 and rng.random() < 0.1:
                    program.arch = "sm_80"
                return program, program.expected()
        except Inexact:
            continue


def build(source: str, name: str) -> Any:
    """The `main` that a module with this text defines."""
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    scope: dict[str, Any] = {"__name__": "generated"}
    exec(compile(source, name, "exec", dont_inherit=True), scope)
    return scope["main"]


def check(seed: int, target: str) -> list[str]:
    """Run one case and return the features that it reached. A wrong result raises AssertionError."""
    program, expected = generate(seed, target == "pto")
    device, tensors = "cuda" if target == "cuda" else "cpu", {}
    for name, (array, values) in program.tensors.items():
        tensor = torch.from_numpy(values).to(getattr(torch, array.dtype))
        # A tensor that starts off a 16-byte line makes the launcher ask for a more general build.
        offset = int(program.chance(0.01))
        room = torch.empty(array.size + offset, dtype=tensor.dtype, device=device)
        tensors[name] = room[offset:].view(array.shape).copy_(tensor)
    with warnings.catch_warnings(), at_any_size(seed) if seed % 2 == 0 else contextlib.nullcontext():
        warnings.simplefilter("ignore", TileLangWarning)
        func = build(program.source(), f"<seed {seed}>")
        machine = (
            target if target in ("cuda", "pto") else {"kind": target.replace("nvrtc", "cuda"), "arch": program.arch}
        )
        kernel = tilelang.compile(func, target=machine, pass_configs=program.configs)
        if target == "nvrtc":
            tensors = {}
        else:
            kernel(*tensors.values(), *program.scalars.values())
    for name, tensor in tensors.items():
        got, want = tensor.cpu().double().numpy(), expected[name]
        wrong = np.argwhere(got != want)
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(f"{len(wrong)} of {got.size} wrong in {name}: {got[at]} at {at}, not {want[at]}")
    source = kernel.get_kernel_source()
    decisions = str(getattr(kernel.lowered, "decisions", ""))
    return [feature for feature, mark in FEATURES.items() if mark in source or mark in decisions]


def prepare(target: str) -> None:
    """Do once, before workers are forked, what each would otherwise do. It must not start CUDA."""
    tilelang.disable_cache()
    func = build(_TRIVIAL, "<trivial>")
    tilelang.compile(func, target="sim") if target == "sim" else tilelang.lower(func, target="sim")


_TRIVIAL = """
import tilelang.language as T
@T.prim_func
def main(X: T.Tensor((8,), "float32")):
    with T.Kernel(1):
        T.clear(X)
"""
