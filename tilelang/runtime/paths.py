"""Where the native sources and the cache are."""

from __future__ import annotations

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
NATIVE_SOURCES = _PACKAGE / "native" if (_PACKAGE / "native").is_dir() else _PACKAGE.parent / "src"


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilelang"
    return Path(os.environ.get("TILELANG_CACHE_DIR") or default)
