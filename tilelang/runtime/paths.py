"""Where the native sources and the cache are."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
NATIVE_SOURCES = PACKAGE / "native" if (PACKAGE / "native").is_dir() else PACKAGE.parent / "src"


def cache_directory() -> Path:
    """`TILELANG_CACHE_DIR`, or `tilelang` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilelang"
    return Path(os.environ.get("TILELANG_CACHE_DIR") or default)
