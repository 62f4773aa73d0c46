"""The container of cache entries and exported kernels: a versioned, checksummed ZIP of named parts."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import struct
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path

from tilelang.errors import FormatError

PARTIAL_SUFFIX = ".partial"
_MAGIC = b"TILELANG"
_HEADER = struct.Struct("<8sI32s")


def pack(parts: Mapping[str, bytes], version: int = 1, compression_level: int | None = None) -> bytes:
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as members:
        for name, data in parts.items():
            # ZipInfo has a fixed date, so equal parts give equal files.
            members.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compression_level)
    return _HEADER.pack(_MAGIC, version, hashlib.sha256(body.getvalue()).digest()) + body.getvalue()


def read(path: Path) -> dict[str, bytes]:
    return unpack(path.read_bytes(), str(path))[1]


def unpack(data: bytes, path: str, newest: int = 1) -> tuple[int, dict[str, bytes]]:
    """The version and the parts. `path` is for messages."""
    if not data.startswith(_MAGIC):
        raise FormatError(f"{path} is not a file that tilelang wrote")
    _, version, checksum = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
    if version > newest:
        raise FormatError(f"{path} has format version {version}, and this tilelang reads up to {newest}. Upgrade it.")
    body = data[_HEADER.size :]
    if version < 1 or hashlib.sha256(body).digest() != checksum:
        raise FormatError(f"{path} is damaged: its checksum does not match. Copy or export it again.")
    with zipfile.ZipFile(io.BytesIO(body)) as members:
        return version, {name: members.read(name) for name in members.namelist()}


def write_whole(path: Path, data: bytes) -> None:
    """Write a file that other processes see either whole or not at all."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(data)
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
