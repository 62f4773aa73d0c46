"""The processes that tune together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilelang.errors import TuningError
from tilelang.jit.trial import describe


class Ranks:
    """`group` is False for this process alone, True for the default process group, or a process group."""

    def __init__(self, group: Any) -> None:
        self.group = None if group is True else group
        is_shared = (
            group not in (False, None) and torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        self.rank = torch.distributed.get_rank(self.group) if is_shared else 0
        self.count = torch.distributed.get_world_size(self.group) if is_shared else 1

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one raises, all do, and none is left waiting."""
        if self.count == 1:
            return [work()]
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        parts: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(parts, (result, failure and describe(failure)), self.group)
        for rank, (_, complaint) in enumerate(parts):
            if complaint:
                raise failure or TuningError(f"Tuning failed on rank {rank}. {complaint}")
        return [result for result, _ in parts]
