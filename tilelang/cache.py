"""The disk cache of compiled kernels.

An entry is one checksummed file that appears by a rename, so processes share the cache without locks.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from tilelang.errors import FormatError, warn
from tilelang.runtime import archive
from tilelang.runtime.paths import NATIVE_SOURCES, cache_directory

__all__ = ["cache_directory", "cache_usage", "clear_cache", "disable_cache", "enable_cache", "is_cache_enabled"]

_SUFFIX = ".tlcache"
_DEFAULT_MEGABYTES = 1024
_ABANDONED_SECONDS = 3600
_is_enabled: bool | None = None
_unwritable: set[Path] = set()
_written_since_trim: dict[Path, int] = {}


def enable_cache() -> None:
    """Use the disk cache, whatever `TILELANG_DISABLE_CACHE` says."""
    global _is_enabled
    _is_enabled = True


def disable_cache() -> None:
    """Neither read nor write kernels and tuning results on disk, in this process."""
    global _is_enabled
    _is_enabled = False


def is_cache_enabled() -> bool:
    """Whether kernels and tuning results are kept on disk."""
    from_environment = os.environ.get("TILELANG_DISABLE_CACHE", "").lower() in ("", "0", "false", "no", "off")
    return from_environment if _is_enabled is None else _is_enabled


def cache_usage() -> tuple[int, int]:
    """How many entries the cache has, and their bytes."""
    files = _files()
    return len(files), sum(status.st_size for _, status in files)


def clear_cache(tuning: bool = False) -> None:
    """Remove every cached kernel, and with `tuning` the tuning results. Files that tilelang did not write stay."""
    results = tuning_folder().glob("[0-9a-f]" * 64 + ".json") if tuning else ()
    for path in (*(path for path, _ in _files()), *results):
        path.unlink(missing_ok=True)


def tuning_folder() -> Path:
    return cache_directory() / "tuning"


def size_limit() -> int:
    text = os.environ.get("TILELANG_CACHE_MAX_MB") or _DEFAULT_MEGABYTES
    try:
        return int(float(text) * 2**20)
    except (ValueError, OverflowError):
        warn(f"TILELANG_CACHE_MAX_MB={text} is not a number, so the limit is {_DEFAULT_MEGABYTES}", None)
        return _DEFAULT_MEGABYTES * 2**20


def digest(*ingredients: object) -> str:
    """A key made from values whose `repr` is complete and the same in every process."""
    return hashlib.sha256(repr(ingredients).encode(errors="backslashreplace")).hexdigest()


def digest_of_files(root: Path, files: Iterable[Path]) -> str:
    """A key made from the files' contents and their names under `root`, which survives a reinstall."""
    return digest(
        *((str(file.relative_to(root)), hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(files))
    )


@functools.cache
def native_digest(*folders: str) -> str:
    """A key made from the C++ sources in these folders of `src`."""
    files = (file for folder in folders for file in (NATIVE_SOURCES / folder).rglob("*"))
    return digest_of_files(NATIVE_SOURCES, (file for file in files if file.suffix in (".h", ".cpp")))


def without_quotations(source: str) -> str:
    """Generated source without the comments that quote the user's lines, which do not shape its binary."""
    return re.sub(r"(?m)^ *// \S+:\d+: .*[^\\\n]$", "", source)


def includes_outside_files(source: str, flags: Sequence[str]) -> bool:
    """Whether a build may read headers of the user's, which no key covers."""
    return any(flag.startswith("-I") for flag in flags) or bool(re.search(r'#\s*include\s*("|</)', source))


def fetch(key: str, even_if_disabled: bool = False) -> dict[str, bytes] | None:
    if not (even_if_disabled or is_cache_enabled()):
        return None
    path = _folder() / f"{key}{_SUFFIX}"
    try:
        parts = archive.read(path)
    except (OSError, FormatError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return parts


def store(key: str, parts: Mapping[str, bytes], even_if_disabled: bool = False) -> None:
    if not (even_if_disabled or is_cache_enabled()):
        return
    folder, data, limit = _folder(), archive.pack(parts, compression_level=1), size_limit()
    if write_or_warn(folder / f"{key}{_SUFFIX}", data):
        # Listing the folder takes a while, so trimming leaves room for the writes until the next time.
        _written_since_trim[folder] = _written_since_trim.get(folder, limit) + len(data)
        if _written_since_trim[folder] > limit // 10:
            _written_since_trim[folder] = 0
            _trim(limit - limit // 10)


def fetch_or_build(
    key: str | None, build: Callable[[], dict[str, bytes]], even_if_disabled: bool = False
) -> dict[str, bytes]:
    """An entry's parts, which are built and stored if it is missing. Without a key they are only built."""
    if key is None:
        return build()
    if (parts := fetch(key, even_if_disabled)) is None:
        store(key, parts := build(), even_if_disabled)
    return parts


def write_or_warn(path: Path, data: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        archive.write_whole(path, data)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warn(
                f"Nothing is cached in {path.parent}: {error.strerror}. TILELANG_CACHE_DIR names another folder.", None
            )
        return False
    return True


def _folder() -> Path:
    return cache_directory() / "kernels"


def _files() -> list[tuple[Path, os.stat_result]]:
    files = []
    for path in _folder().glob(f"*{_SUFFIX}*"):
        with contextlib.suppress(OSError):  # Another process may have just removed it.
            files.append((path, path.stat()))
    return files


def _trim(budget: int) -> None:
    """Remove the entries used least recently, and what killed writers left."""
    for path, status in sorted(_files(), key=lambda file: -file[1].st_mtime):
        if path.suffix == archive.PARTIAL_SUFFIX:
            is_surplus = time.time() - status.st_mtime > _ABANDONED_SECONDS
        else:
            budget -= status.st_size
            is_surplus = budget < 0
        if is_surplus:
            with contextlib.suppress(OSError):
                path.unlink()
