"""What a case of a library is, and how its results are judged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
BF16, F32 = torch.bfloat16, torch.float32


class Tolerance(NamedTuple):
    """Every element may be off by these shares of its own reference and of the largest one, added up."""

    of_element: float
    of_largest: float


EXACT = Tolerance(0, 0)
# Two results that round the same real number can differ by one step. The second figure leaves room for sums.
BY_DTYPE = {BF16: Tolerance(2**-7, 2**-9), F32: Tolerance(0, 2**-16)}


@dataclass(frozen=True)
class Case:
    run: Callable[[], Any]
    reference: Callable[[], Any] | None
    tolerance: Tolerance | list[Tolerance | None] | None = None
    """One for all results or one for each. None goes by a result's type."""
    canonical: Callable[[Any], Any] = lambda results: results
    """What the reference can know of results whose order or random draws are free."""


class Size(NamedTuple):
    tokens: int
    hidden: int


Maker = Callable[[], Case]
# The simulator runs the first, the GPU the first two, and the last is timed.
SIZES = {"small": Size(37, 1024), "medium": Size(1001, 7168), "large": Size(8192, 4096)}
CASES: dict[str, dict[str, Maker]] = {size: {} for size in SIZES}


def cases(*variants: dict[str, Any]) -> Callable[[Callable[..., Case]], Callable[..., Case]]:
    """Registers `function(size, **variant)` at every size."""

    def register(function: Callable[..., Case]) -> Callable[..., Case]:
        for variant in variants or ({},):
            options = ",".join(key if value is True else f"{key}={value}" for key, value in variant.items())
            name = f"{function.__module__.removeprefix('cases_')}.{function.__name__}({options})"
            for label, size in SIZES.items():
                CASES[label][name.replace("torch.", "").replace(" ", "")] = partial(function, size, **variant)
        return function

    return register


def normal(*shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif value is not None:
        yield value


def with_gradients(function: Callable[..., Any], *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The outputs, and then the gradient for each input. Outputs of one shape always get the same gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = list(tensors_in(function(*leaves)))
    generator = torch.Generator(DEVICE).manual_seed(1)
    seeds = [torch.randn(y.shape, device=DEVICE, generator=generator).bfloat16().to(y.dtype) for y in outputs]
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, seeds)]


def differences(case: Case, got: Any, expected: Any) -> Iterator[str]:
    pairs = list(zip(tensors_in(case.canonical(got)), tensors_in(expected), strict=True))
    tolerances = case.tolerance if isinstance(case.tolerance, list) else [case.tolerance] * len(pairs)
    for number, ((result, wanted), tolerance) in enumerate(zip(pairs, tolerances, strict=True)):
        if result.shape != wanted.shape:
            yield f"result {number} has shape {tuple(result.shape)}, not {tuple(wanted.shape)}"
            continue
        of_element, of_largest = tolerance or BY_DTYPE.get(result.dtype, EXACT)
        wide = torch.float32 if result.is_floating_point() else torch.int64
        result, wanted = result.to(wide), wanted.to(wide)
        largest, error = wanted.abs().max(), (result - wanted).abs()
        outside = ~(error <= of_element * wanted.abs() + of_largest * largest)
        if outside.any():
            worst = f"the worst by {float(error.max() / largest):.1e} of the largest"
            yield f"result {number}: {int(outside.sum())} of {outside.numel()} elements are off, {worst}"
