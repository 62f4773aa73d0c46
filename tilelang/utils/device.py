"""The device on which kernels run by default."""

from __future__ import annotations

import torch


def get_current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
