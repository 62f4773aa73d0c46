"""The supported GPUs, as a table of features and limits. Passes test a feature, never a version."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from tilelang.errors import UnsupportedError

REGISTERS_PER_SM = 65536
RESERVED_SHARED_BYTES = 1024  # The driver takes this much for each block.
WARP = 32
WARP_GROUP = 128


@dataclass(frozen=True)
class Arch:
    name: str
    shared_bytes: int
    """The most that one block can have."""
    multiprocessors: int
    """Of the usual card. It steers the order of tiles and the use of registers only."""
    resident_warps: int = 64
    resident_blocks: int = 32
    resident_barriers: int = 0
    """The barrier ids that resident blocks share, or 0 where they limit nothing."""
    has_fp8_mma: bool = False
    promotes_fp8_mma: bool = False
    """Whether `mma.sync` is known to sum fp8 products at float32's precision by itself."""
    has_tma: bool = False
    """With it come the async proxy, `elect.sync`, and mbarriers that count bytes and can be slept on."""
    has_clusters: bool = False
    has_multicast: bool = False
    """Whether one TMA load into several blocks of a cluster is faster than a load by each."""
    has_stmatrix: bool = False
    has_wgmma: bool = False
    has_register_trading: bool = False
    """`setmaxnreg`."""
    has_dependent_launch: bool = False

    @property
    def resident_threads(self) -> int:
        return self.resident_warps * WARP

    def blocks_by_shared_memory(self, used: int) -> int:
        return (self.shared_bytes + RESERVED_SHARED_BYTES) // (used + RESERVED_SHARED_BYTES)


_KIB = 1024
_SM_86 = Arch("sm_86", 99 * _KIB, 84, resident_warps=48, resident_blocks=16)
# Blackwell's own tensor instructions are not used. Nor is `setmaxnreg`, which only its "a" targets have.
_SM_100 = Arch(
    "sm_100", 227 * _KIB, 148, has_fp8_mma=True, has_tma=True, has_clusters=True, has_stmatrix=True,
    has_dependent_launch=True, resident_barriers=64,
)  # fmt: skip
_SM_120 = replace(
    _SM_100, name="sm_120", shared_bytes=99 * _KIB, multiprocessors=170, resident_warps=48, resident_blocks=24,
    resident_barriers=24,
)  # fmt: skip
HOPPER = replace(
    _SM_100, name="sm_90a", multiprocessors=132, promotes_fp8_mma=True, has_multicast=True, has_wgmma=True,
    has_register_trading=True,
)  # fmt: skip
PORTABLE = replace(_SM_86, name="compute_80")
"""What every GPU from Ampere on has. It is built as PTX, which the driver compiles for the card."""
_ARCHES = (
    Arch("sm_80", 163 * _KIB, 108),
    _SM_86,
    replace(_SM_86, name="sm_87", shared_bytes=163 * _KIB, multiprocessors=16),
    replace(_SM_86, name="sm_89", multiprocessors=128, resident_blocks=24, has_fp8_mma=True),
    HOPPER,
    _SM_100,
    replace(_SM_100, name="sm_103"),
    _SM_120,
    replace(_SM_120, name="sm_121", multiprocessors=48),
    PORTABLE,
)


def arch_named(name: str) -> Arch:
    """The row of an architecture. One that is newer than Ampere and has no row gets the portable one."""
    for arch in _ARCHES:
        if name.rstrip("af") == arch.name.rstrip("a"):
            return arch
    number = re.fullmatch(r"(?:sm|compute)_(\d{2,3})[af]?", name)
    if number is None or int(number[1]) < 80:
        hint = f"tilelang needs Ampere or a later GPU, such as {', '.join(arch.name for arch in _ARCHES[:-1])}."
        raise UnsupportedError(f"The architecture {name!r} is not supported", hint=hint)
    return PORTABLE
