"""Keeping torch's disk caches from giving a later process a graph whose kernels it lacks, or has edited.

AOTAutograd looks a graph up by what Dynamo saw. It then skips the tracing that would find the other kernels, such as
those of an operator's backward, and register their operators. Torch's settings belong to a thread, so all this runs in
the one that traces.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

_patches = ExitStack()


def keep_graph_off_disk() -> None:
    """For a kernel that Dynamo did not see. AOTAutograd saves a graph only if Inductor has saved its parts."""
    from torch._dynamo import callback_handler
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    if autograd_config.enable_autograd_cache and torch._guards.CompileContext.try_get() is not None:
        _patches.enter_context(inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False))
        if _restore not in callback_handler.end_callbacks:
            callback_handler.register_end_callback(_restore)


def _restore(_: Any) -> None:
    _patches.close()


def key_graphs_by_kernel(name: str, identity: str) -> None:
    """The caches know a named operator by its name alone, which an edited kernel keeps.

    The kernel goes into their keys. Those that its backward calls are not known yet, so AOTAutograd's cache goes off.
    """
    from torch._functorch import config

    if torch._C._current_graph_task_id() != -1:  # In a backward, the graph has its key already.
        keep_graph_off_disk()
    config.enable_autograd_cache = False
    tag = f" {name}={identity}"
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag
