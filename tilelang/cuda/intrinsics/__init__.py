"""The paths from which TileLang programs import emitter classes. All of them lead to `tilelang.intrinsics`."""

import sys

from tilelang import intrinsics
from tilelang.intrinsics import *  # noqa: F403

for _path in ("macro", "macro.mma_macro_generator", "macro.wgmma_macro_generator"):
    sys.modules[f"{__name__}.{_path}"] = intrinsics
