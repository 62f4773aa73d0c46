"""Helpers at the paths from which TileLang programs import them."""

from tilelang.utils import device, target, tensor
from tilelang.utils.target import determine_target
from tilelang.utils.tensor import TensorSupplyType, get_tensor_supply, map_torch_type, torch_assert_close

__all__ = [
    "TensorSupplyType",
    "determine_target",
    "device",
    "get_tensor_supply",
    "map_torch_type",
    "target",
    "tensor",
    "torch_assert_close",
]
