"""The operators of `tileops` at large workloads of its own manifest.

Results are compared between the compilers, or with torch where the order of atomics or a random draw shows in them.
"""

import inspect
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import tileops
import torch
from library_cases import CASES, DEVICE, EXACT, Case, Tolerance, integers, normal
from tileops import manifest

MAX_BYTES = 1 << 30


def tensor_of(spec: Any) -> torch.Tensor | None:
    if spec is None:
        return None
    dtype = getattr(torch, spec.dtype)
    if spec.values is not None:
        return torch.tensor(spec.values, dtype=dtype, device="cpu" if spec.cpu else DEVICE).reshape(spec.shape)
    if dtype.is_floating_point or dtype.is_complex:
        return normal(*spec.shape, dtype=dtype, scale=0.25)
    return integers(0, 2, *spec.shape).to(dtype)


def size_of(value: Any) -> int:
    """A rough measure of a workload, which is cheaper than building it."""
    if isinstance(value, dict | list):
        return math.prod(map(size_of, value.values())) if isinstance(value, dict) else sum(map(size_of, value)) or 1
    return math.prod(max(int(digits), 1) for digits in re.findall(r"\d+", str(value)))


def workload_of(name: str, entry: dict[str, Any]) -> Any:
    """The one that is two thirds of the way up by size, or the next below it that fits, or else the smallest."""
    plan = manifest.entry_plan(name, entry, manifest.load_adts())
    rows = sorted(entry["workloads"], key=lambda row: size_of(row | {"label": 1, "dtype_cases": 1}))
    sizes = []
    for row in rows[2 * len(rows) // 3 :: -1]:
        call = manifest.instantiate(plan, row, row.get("dtype_cases", [{}])[0])
        sizes.append((sum(map(call.bytes, call.tensors)), call))
        if sizes[-1][0] < MAX_BYTES:
            break
    return min(sizes, key=lambda item: item[0])[1]


def dropout(run: Callable[[], Any], op: Any, x: torch.Tensor) -> Case:
    """The mask depends on which thread takes an element. So this checks what is kept, how much, and how scattered."""

    def canonical(y: torch.Tensor) -> list[torch.Tensor]:
        kept = (y != 0).flatten().float()
        shares = [kept.mean(), *((kept * kept.roll(1 << power)).mean().sqrt() for power in range(14))]
        return [torch.where(y != 0, y, x / (1 - op.p)), torch.stack(shares)]

    def reference() -> list[torch.Tensor]:
        return [x / (1 - op.p), torch.full((15,), 1 - op.p, device=DEVICE)]

    return Case(run, reference, [None, Tolerance(8 / math.sqrt(x.numel()), 0)], canonical)


def permute_align(run: Callable[[], Any], op: Any, experts: torch.Tensor) -> Case:
    """Each expert's routes come in any order, before its padding."""
    routes, size = experts.flatten().long(), op.block_size
    counts = routes.bincount(minlength=op.num_experts)
    owners = torch.repeat_interleave((counts + size - 1) // size)

    def canonical(results: Any) -> list[torch.Tensor]:
        slots, block_owners, total = results
        places = (slots != len(routes)).nonzero().flatten()
        found = slots[places].long()
        return [places, found.sort().values, routes[found], block_owners[: len(owners)], total]

    def reference() -> list[torch.Tensor]:
        numbers, ordered = torch.arange(len(routes), device=DEVICE), routes.sort().values
        padding = -counts % size
        places = numbers + (padding.cumsum(0) - padding)[ordered]
        return [places, numbers, ordered, owners, torch.tensor([len(owners) * size], device=DEVICE)]

    return Case(run, reference, EXACT, canonical)


def pre_permute(run: Callable[[], Any], op: Any, tokens: torch.Tensor, experts: torch.Tensor) -> Case:
    """Each expert's rows come in any order. The workload packs them tightly, and gives where each expert's end."""
    routes = experts.flatten().long()

    def canonical(results: Any) -> list[torch.Tensor]:
        rows, ends, places = results
        return [rows[places.long()], ends, places.sort().values, routes[places.argsort()]]

    def reference() -> list[torch.Tensor]:
        ends, numbers = routes.bincount(minlength=op.num_local_experts).cumsum(0), torch.arange(len(routes))
        return [tokens.repeat_interleave(experts.shape[1], 0), ends, numbers.to(DEVICE), routes.sort().values]

    return Case(run, reference, EXACT, canonical)


def top_k(run: Callable[[], Any], op: Any, logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor) -> Case:
    """The positions come in any order, and ties may go either way. One past the last selects nothing."""
    keys = torch.arange(logits.shape[2] + 1, device=DEVICE)
    is_seen = (keys >= starts[..., None, None]) & (keys < ends[..., None, None])
    scores = torch.where(is_seen, torch.nn.functional.pad(logits.mT, (0, 1)), -1e30)

    def canonical(positions: torch.Tensor) -> torch.Tensor:
        return scores.gather(-1, positions.long()).sort(descending=True).values

    return Case(run, lambda: scores.topk(op.top_k).values, EXACT, canonical)


WITH_REFERENCE = {
    "DropoutFwdOp": dropout,
    "MoEPermuteAlignFwdOp": permute_align,
    "MoEPrePermuteFwdOp": pre_permute,
    "TopKSelectFwdOp": top_k,
}


def case_of(op_class: type, name: str, entry: dict[str, Any]) -> Case:
    call = workload_of(name, entry)
    inputs = {key: tensor_of(spec) for key, spec in call.specs.items() if key in call.signature.inputs}
    op = op_class(**call.arguments({key: tensor_of(call.specs[key]) for key in call.signature.ctor_tensors}))
    run = partial(op, **inputs)
    return WITH_REFERENCE[name](run, op, *inputs.values()) if name in WITH_REFERENCE else Case(run, None)


def dense_prefill() -> Case:
    """The operator's usual workload is in fp8, for which it has other kernels."""
    q, k, v = (normal(2, 2048, heads, 128) for heads in (32, 8, 8))
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    run = partial(tileops.attention.GQADenseFwdOp(is_causal=True), q, k, v)
    return Case(
        run, lambda: attend(*(x.float().transpose(1, 2) for x in (q, k, v))).transpose(1, 2), Tolerance(0, 2**-7)
    )


def register() -> None:
    """Of the operators whose kernels are in the same files, the first."""
    seen = set()
    for name, entry in manifest.load_manifest().items():
        op_class = getattr(getattr(tileops, entry["family"]), name, None)
        files = op_class and frozenset(map(inspect.getfile, op_class.kernel_types.values()))
        if files and files not in seen:
            seen.add(files)
            CASES["large"][f"tileops.{name}"] = partial(case_of, op_class, name, entry)


register()
CASES["large"]["tileops.GQADenseFwdOp(bf16)"] = dense_prefill
