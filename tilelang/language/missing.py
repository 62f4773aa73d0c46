"""What `T.<name>` gives when the language has no such name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tilelang.errors import UnsupportedError
from tilelang.language.builder import refuse

# Pattern of names, what they need, and what to write instead.
_REFUSED = (
    (r"tcgen05_\w+|ptx_tcgen05_\w+|\w*_tmem|alloc_tcgen05_\w+|clc_\w+|\w+_blockscaled|tma_(gather|scatter)4\w*",
     "a Blackwell GPU", "T.gemm with a fragment as accumulator runs on Ampere to Hopper."),
    (r"tvm_mfma\w*|tvm_rdna_\w+|\w*_mfma|ds_read_tr\w+|s_waitcnt|sched_(group_)?barrier|s_setprio",
     "an AMD GPU", "T.gemm and T.copy pick NVIDIA's instructions."),
    (r"simdgroup_\w+|make_filled_simdgroup_matrix|cooperative_tensor_\w+", "an Apple GPU", "Use T.gemm."),
    (r"ptx_(mma_\w+|wgmma_\w+)|\w+_descriptor|tma_load_\w+",
     "the register and descriptor conventions of TileLang's own compiler", "Use T.gemm, T.wgmma_gemm or T.tma_copy."),
)  # fmt: skip


def missing(name: str, known: Iterable[str]) -> Any:
    """An operation that refuses when it is called, so that a module which only mentions it still imports."""
    for pattern, need, hint in _REFUSED:
        if re.fullmatch(pattern, name):

            def refused(*args: Any, _need: str = need, _hint: str = hint, **kwargs: Any) -> NoReturn:
                raise refuse(f"T.{name} is not supported: it needs {_need}", _hint, UnsupportedError)

            return refused
    nearest = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], 1)
    raise AttributeError(f"tilelang.language has no `{name}`." + (f" Did you mean T.{nearest[0]}?" if nearest else ""))
