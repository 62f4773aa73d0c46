"""Showing what the compiler did: its decisions, the kernel's resources and the machine code."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilelang.cuda.arch import REGISTERS_PER_SM, WARP, Arch
from tilelang.errors import Location, ToolchainError, UnsupportedError
from tilelang.runtime.gpu import is_portable

if TYPE_CHECKING:
    from tilelang.cuda.backend import Lowered
    from tilelang.cuda.codegen.nvrtc import Binary

_REGISTER_GRANULE = 8
_SCHEDULERS = 4


def describe_decisions(decisions: Iterable[tuple[Location | None, str]]) -> list[str]:
    by_line: dict[Location | None, list[str]] = {}
    for location, text in decisions:
        by_line.setdefault(location, []).append(text)
    lines = []
    for location in sorted(by_line, key=lambda place: (place.file, place.line) if place else ("", 0)):
        lines.append(f"{Path(location.file).name}:{location.line}  {location.text}" if location else "the whole kernel")
        lines += [f"    {text}" for text in by_line[location]]
    return lines


def explain(lowered: Lowered, arch: Arch, get_binary: Callable[[], Binary]) -> str:
    lines = [f"{lowered.plan['name']} for {arch.name}", "", *describe_decisions(lowered.decisions)]
    try:
        log = get_binary().log
    except ToolchainError:
        log = ""
    for launch in {launch["name"]: launch for launch in lowered.plan["launches"]}.values():
        lines += ["", f"{launch['name']}:", *(f"    {text}" for text in _resources(launch, arch, log))]
    return "\n".join(lines)


def _resources(launch: Mapping[str, Any], arch: Arch, log: str) -> list[str]:
    cluster = (
        "" if launch["cluster"] == [1, 1, 1] else f", in clusters of {'x'.join(map(str, launch['cluster']))} blocks"
    )
    lines = [
        f"threads: {launch['threads']} a block{cluster}",
        f"shared memory: {launch['shared_bytes']} of {arch.shared_bytes} bytes",
    ]
    pattern = rf"properties for {launch['name']}\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    pattern += r".*?Used (\d+) registers(?:, used (\d+) barriers)?"
    report = re.search(pattern, log, re.DOTALL)
    if report is None:
        reason = "until a GPU's driver compiles the PTX" if is_portable(arch.name) else "without NVRTC"
        return [*lines, f"registers, spills and occupancy: unknown {reason}"]
    stack, spills, registers, barriers = map(int, report.groups("0"))
    most_warps, most_blocks = arch.resident_warps, arch.resident_blocks
    warps = -(-launch["threads"] // WARP)
    per_warp = -(-max(registers, 1) // _REGISTER_GRANULE) * _REGISTER_GRANULE * WARP
    limits = {
        "threads": min(most_warps // warps, most_blocks),
        "registers": REGISTERS_PER_SM // _SCHEDULERS // per_warp * _SCHEDULERS // warps,
        "shared memory": arch.blocks_by_shared_memory(launch["shared_bytes"]),
    }
    if barriers and arch.resident_barriers:
        limits["barriers"] = arch.resident_barriers // barriers
    blocks = min(limits.values())
    reasons = " and ".join(name for name, count in limits.items() if count == blocks)
    traded = " at launch, then moved between the warps" if launch["entry_registers"] else ""
    serialised = re.search(rf"instructions are serialized (due to .*) in (the )?function '{launch['name']}'", log)
    return [
        *lines,
        *([f"gemms: none stays in flight, as ptxas waits for each {serialised[1]}"] if serialised else []),
        f"registers: {registers} a thread{traded}",
        f"spills: {spills} bytes, with a stack of {stack} bytes",
        f"occupancy: {blocks} blocks a multiprocessor ({blocks * warps} of {most_warps} warps), limited by {reasons}",
        _grid(launch, blocks * arch.multiprocessors),
    ]


def _grid(launch: Mapping[str, Any], resident: int) -> str:
    extents: list[Any] = [
        formula[0] if len(formula) == 1 and isinstance(formula[0], int) else None for formula in launch["grid"]
    ]
    if None in extents:
        return f"grid: sized at the call; a wave has {resident} blocks"
    shape, count = "x".join(map(str, extents)).removesuffix("x1").removesuffix("x1"), math.prod(extents)
    what = f"tiles on at most {resident} persistent blocks" if launch["persistent"] else "blocks"
    return f"grid: {shape} {what}, in {count / max(resident, 1):.2f} waves of {resident}"


def find_disassembler() -> str | None:
    """`nvdisasm` from the path, a CUDA toolkit, NVIDIA's wheel or Triton's."""
    folders = [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    folders += [
        f"{site}/{place}" for site in sys.path if site for place in ("nvidia/cu13/bin", "triton/backends/nvidia/bin")
    ]
    return shutil.which("nvdisasm", path=os.pathsep.join(folders))


def disassemble(cubin: bytes) -> str:
    tool = find_disassembler()
    if tool is None:
        raise ToolchainError("SASS needs nvdisasm. Install it with `pip install nvidia-cuda-nvdisasm`.")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        done = subprocess.run(
            [tool, "--print-code", "--print-line-info-inline", file.name], capture_output=True, text=True
        )
    if done.returncode:
        raise ToolchainError(f"{tool} failed: {done.stderr}")
    return done.stdout


def write_files(folder: Path, texts: Mapping[str, str], optional: Mapping[str, Callable[[], str]]) -> None:
    """An optional file says so if its tool is missing, and is left out if the target has no such thing."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = dict(texts)
    for name, produce in optional.items():
        try:
            texts[name] = produce()
        except ToolchainError as error:
            texts[name] = f"// {error}\n"
        except UnsupportedError:
            continue
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
