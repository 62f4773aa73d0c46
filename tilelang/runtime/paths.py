"""Where the native sources and the cache are."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
NATIVE_SOURCES = PACKAGE / "native" if (PACKAGE / "native").is_dir() else PACKAGE.parent / "src"


def cache_directory() -> Path:
    """`TILELANG_CACHE_DIR`, or `tilelang` in the user's cache folder."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilelang")
    folder = os.path.expanduser(os.environ.get("TILELANG_CACHE_DIR") or default)
    # A container's user may have no home. Nothing can be made under /dev/null, which costs only a warning.
    return Path(os.devnull, folder) if folder.startswith("~") else Path(folder)
