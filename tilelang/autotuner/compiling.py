"""Compiling candidates on every core.

A tile program holds Python objects that cannot be sent to another process, so each is handed down by a fork.
The children never touch the GPU.
"""

from __future__ import annotations

import os
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _worker_count() -> int:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(int(os.environ.get("TILELANG_AUTO_TUNING_CPU_COUNTS", 0)), 0) or max(
        len(os.sched_getaffinity(0)) // ranks_here, 1
    )


def _fork(job: Callable[[], Any]) -> tuple[Connection, int]:
    reader, writer = Pipe(duplex=False)
    with warnings.catch_warnings():
        # A lock inherited from another thread can stall the child, which the timeout then ends.
        warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
        child = os.fork()
    if child:
        writer.close()
        return reader, child
    try:
        warnings.simplefilter("ignore")
        try:
            writer.send(job())
        except Exception as error:
            writer.send(describe(error))
    finally:
        os._exit(0)


def run_forked(jobs: Iterable[tuple[int, Callable[[], Any] | str]], timeout: float) -> Iterator[tuple[int, Any]]:
    """Each job's number with its result, or with a string that says why it has none, as they finish."""
    running: dict[Any, tuple[int, int, float]] = {}

    def end(reader: Connection) -> int:
        number, child, _ = running.pop(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        reader.close()
        return number

    def collect() -> Iterator[tuple[int, Any]]:
        earliest = min(deadline for _, _, deadline in running.values())
        ready = wait(list(running), max(earliest - time.monotonic(), 0))
        for reader, (_, _, deadline) in list(running.items()):
            if reader in ready:
                try:
                    result = reader.recv()
                except (EOFError, OSError):
                    result = "The compiler's process died"
                yield end(reader), result
            elif time.monotonic() >= deadline:
                yield end(reader), f"Compiling took more than {timeout:g} s"

    try:
        for number, job in jobs:
            if isinstance(job, str):
                yield number, job
                continue
            while len(running) >= _worker_count():
                yield from collect()
            reader, child = _fork(job)
            running[reader] = number, child, time.monotonic() + timeout
        while running:
            yield from collect()
    finally:
        for reader in list(running):
            end(reader)
