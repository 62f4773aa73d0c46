"""An exported kernel as a C header and source, which do what the launcher does and need only the CUDA driver."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tilelang.jit.export import Exported, ExportedVariant
from tilelang.runtime.gpu import TENSOR_MAP_SWIZZLES, TENSOR_MAP_TYPES, capabilities_of, has_faulty_tensor_maps
from tilelang.runtime.paths import NATIVE_SOURCES
from tilelang.runtime.signature import storage_of

_COMMON_ERRORS = 6
_CHECKED = {
    "+": "add", "-": "sub", "*": "mul", "<<": "shl", "<<%": "wrapping_shl", ">>": "shr", "/": "div", "rem": "rem",
    "//": "floor_div", "%": "floor_mod",
}  # fmt: skip
_TAKEN_NAMES = re.compile(
    r"(tl_|TL_|cu[A-Z]).*|main|int|char|float|double|long|short|void|new|delete|class|default|switch"
)


def write(exported: Exported, stem: Path, name: str | None) -> None:
    name = name or stem.name
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or _TAKEN_NAMES.fullmatch(name):
        raise ValueError(f"{name!r} cannot be the name of a C function. Give another as `name`.")
    writer = _Writer(exported, name)
    stem.with_name(f"{stem.name}.h").write_text(writer.header(), encoding="utf-8")
    stem.with_name(f"{stem.name}.c").write_text(writer.source(), encoding="utf-8")


def _expression(postfix: Sequence[Any]) -> str:
    stack: list[str] = []
    for item in postfix:
        if not isinstance(item, str):
            value = (item + 2**63) % 2**64 - 2**63
            stack.append("INT64_MIN" if value == -(2**63) else f"INT64_C({value})")
        elif item.startswith("$"):
            stack.append(f"s[{item[1:]}]")
        elif item == "not":
            stack[-1] = f"(!{stack[-1]})"
        elif item in ("?", "in"):
            stack[-3:] = [("({} ? {} : {})" if item == "?" else "tl_in(e, {}, {}, {})").format(*stack[-3:])]
        else:
            a, b = stack[-2:]
            stack[-2:] = [
                f"tl_{_CHECKED[item]}(e, {a}, {b})"
                if item in _CHECKED
                else f"tl_{item}({a}, {b})"
                if item in ("min", "max")
                else f"(int64_t)((uint64_t){a} {item[0]} (uint64_t){b})"
                if item.endswith("%")
                else f"(int64_t)({a} {item} {b})"
            ]
    return stack[0]


def _array(formulas: Sequence[Any]) -> str:
    return "{" + (", ".join(map(_expression, formulas)) or "0") + "}"


def _string(text: str) -> str:
    return (
        '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode()) + '"'
    )


def _comment(text: str) -> str:
    return f"/* {re.sub(r'[*]/|/[*]|[?][?]|[^ -~]', lambda match: ' '.join(ascii(match[0])[1:-1]), text)} */"


def _scalar_type(dtype: str) -> str:
    """A narrow float is passed as its bits."""
    torch_dtype = storage_of(dtype)[0]
    if dtype in ("float32", "float64", "bool"):
        return {"float32": "float", "float64": "double", "bool": "bool"}[dtype]
    is_signed = torch_dtype.is_signed and not torch_dtype.is_floating_point
    return f"{'' if is_signed else 'u'}int{8 * torch_dtype.itemsize}_t"


def _indented(lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Writer:
    def __init__(self, exported: Exported, name: str) -> None:
        self.exported, self.name, self.plan = exported, name, exported.variants[0].plan
        self.messages: list[str] = []
        self.parameters: list[dict[str, Any]] = self.plan["parameters"]
        self.tensors = [entry for entry in self.parameters if entry["kind"] == "tensor"]
        self.workspaces = [self.parameters[position] for position in self.plan["workspaces"]]
        sizes = (size for entry in self.tensors for size in (*entry["shape"], *(entry["strides"] or ())))
        self.sizes = {size["binds"][0]: size["binds"][3] for size in sizes if "binds" in size}
        """The slot of each run-time size, and its bits."""
        self.arguments = [self.argument(entry) for entry in self.parameters if entry not in self.workspaces]
        self.arguments += [("int64_t", slot, self.plan["slots"][slot]) for slot in self.sizes]

    def argument(self, entry: dict[str, Any]) -> tuple[str, int, str]:
        """Its C type, its slot, and what to say of it."""
        if entry["kind"] == "scalar":
            return _scalar_type(entry["dtype"]), entry["slot"], f"{entry['name']}: {entry['dtype']}"
        about = entry["name"]
        if entry["kind"] == "tensor":
            shape, strides = (", ".join(size["text"] for size in entry[key] or ()) for key in ("shape", "strides"))
            about += f": {entry['dtype']} ({shape}), " + (f"strides ({strides})" if strides else "contiguous")
        return "void*" if entry["is_written"] else "const void*", entry["slot"], about

    def header(self) -> str:
        arches = " and ".join(dict.fromkeys(variant.arch for variant in self.exported.variants))
        parameters = "".join(f"    {kind} {_comment(about)},\n" for kind, _, about in self.arguments)
        return f"""{_comment(f"A kernel for {arches}, exported by {self.exported.producer}. Link with -lcuda.")}
#pragma once
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Launches in the calling thread's current context, and does not wait. Any thread may call it.
   Gives 0, or a positive CUresult, or a negative code if the arguments are refused and nothing was launched. */
int {self.name}(
{parameters}    void* /* a CUstream or a cudaStream_t */);

/* What a code means. */
const char* {self.name}_error(int);

#ifdef __cplusplus
}}
#endif
"""

    def source(self) -> str:
        lines = [self.header().replace("#pragma once\n", ""), (NATIVE_SOURCES / "export" / "runtime.h").read_text()]
        for number, variant in enumerate(self.exported.variants):
            lines += [*self.tables(number, variant), *self.variant(number, variant)]
        lines += [*self.checks(), *self.entry()]
        messages = ",\n    ".join(["TL_COMMON_MESSAGES", *map(_string, self.messages)])
        return "\n".join(lines) + (
            f"""
const char* {self.name}_error(int code) {{
  static const char* const messages[] = {{
    {messages}}};
  const char* text = 0;
  if (code >= 0) cuGetErrorString(code, &text);
  else if (code >= -{_COMMON_ERRORS + len(self.messages)}) text = messages[-code - 1];
  return text ? text : "An unknown error";
}}
"""
        )

    def require(self, condition: str, message: str) -> str:
        if message not in self.messages:
            self.messages.append(message)
        return f"TL_REQUIRE({condition}, -{_COMMON_ERRORS + 1 + self.messages.index(message)});"

    def tables(self, number: int, variant: ExportedVariant) -> Iterator[str]:
        owner = next(place for place, other in enumerate(self.exported.variants) if other.image == variant.image)
        if owner == number:
            yield f"static const unsigned char tl_image_{number}[] __attribute__((aligned(64))) = {{"
            yield from (
                ",".join(map(str, variant.image[at : at + 32])) + "," for at in range(0, len(variant.image), 32)
            )
            yield f"}};\nstatic tl_module tl_module_{number} = {{tl_image_{number}, 0}};"
        for place, launch in enumerate({launch["name"]: launch for launch in variant.plan["launches"]}.values()):
            flags = ", ".join(str(int(launch[key])) for key in ("persistent", "dependent", "cooperative"))
            yield (
                f"static const tl_function tl_function_{number}_{place} = {{&tl_module_{owner}, "
                f"{_string(launch['name'])}, "
                f"{launch['threads']}, {launch['shared_bytes']}, {{{', '.join(map(str, launch['cluster']))}}}, "
                f"{launch['entry_registers']}, {flags}}};\nstatic tl_loaded tl_loaded_{number}_{place};"
            )

    def variant(self, number: int, variant: ExportedVariant) -> Iterator[str]:
        """A function that launches it, or gives TL_UNFIT if the arguments break what it assumes."""
        plan = variant.plan
        used = [entry for entry in plan["parameters"] if entry.get("is_used")]
        body = ["(void)s, (void)e, (void)device, (void)stream;"]
        for entry in used:
            conditions = [f"s[{entry['slot']}] % {entry['alignment']} == 0"]
            conditions += [f"{_expression(formula)} % {factor} == 0" for formula, factor in entry["multiples"]]
            others = [other for other in used if other is not entry and entry["is_written"]]
            conditions += [f"!{_overlap(entry, other)}" for other in others if not plan["allows_overlap"]]
            body.append(f"TL_REQUIRE({' && '.join(conditions)}, TL_UNFIT);")
        for *pair, may_coincide in plan["apart"]:
            a, b = (plan["parameters"][position] for position in pair)
            condition = f"!{_overlap(a, b)}" + (f" || ({_coincidence(a, b)})" if may_coincide else "")
            body.append(self.require(condition, f"`{a['name']}` and `{b['name']}` must not overlap"))
        names = list(dict.fromkeys(launch["name"] for launch in plan["launches"]))
        arch = self.exported.variants[number].arch
        launches = (_launch(item, f"{number}_{names.index(item['name'])}", plan, arch) for item in plan["launches"])
        # A first round only checks, so that a bad launch stops the call before any.
        body.append(f"for (int launches = {int(len(plan['launches']) == 1)}; launches < 2; ++launches) {{")
        body += [*_indented([line for lines in launches for line in lines]), "}", "return 0;"]
        yield from (
            f"\nstatic int tl_run_{number}(int64_t* s, int* e, int device, void* stream) {{",
            *_indented(body),
            "}\n",
        )

    def checks(self) -> Iterator[str]:
        body = ["(void)s, (void)e, (void)device;"]
        for slot, bits in self.sizes.items():
            message = f"The size `{self.plan['slots'][slot]}` must fit in int{bits}"
            body.append(self.require(f"s[{slot}] >= INT{bits}_MIN && s[{slot}] <= INT{bits}_MAX", message))
        for entry in self.tensors:
            body += ["{", *_indented(self.tensor_checks(entry)), "}"]
        for check in self.plan["checks"]:
            body.append(
                self.require(_expression(check["holds"]), f"The arguments fail an assertion: {check['message']}")
            )
        yield from ("static int tl_check(int64_t* s, int* e, int device) {", *_indented([*body, "return 0;"]), "}\n")

    def tensor_checks(self, entry: dict[str, Any]) -> Iterator[str]:
        name, slot, rank = f"`{entry['name']}`", entry["slot"], len(entry["shape"])
        dtype, packing, lanes = storage_of(entry["dtype"])
        yield f"const int64_t shape[] = {_array([size['value'] for size in entry['shape']])};"
        if entry["strides"]:
            yield f"const int64_t strides[] = {_array([size['value'] for size in entry['strides']])};"
        bits = 8 * dtype.itemsize * lanes // packing
        yield f"const int64_t bytes = tl_reach(e, {rank}, shape, {'strides' if entry['strides'] else 0}, {bits});"
        yield self.require("bytes >= 0", f"{name} must have no negative extent or stride")
        yield f"s[{slot + 1}] = s[{slot}], s[{slot + 2}] = tl_add(e, s[{slot}], bytes);"
        if entry["is_used"] and entry not in self.workspaces:
            yield self.require(f"tl_is_on(s + {slot}, device)", f"{name} must be memory of the current context's GPU")
            yield self.require(f"s[{slot}] % {dtype.itemsize * lanes} == 0", f"{name} must be aligned for its type")
        if entry["change"] == "store" and entry["strides"]:
            message = f"{name} must not overlap itself, as the kernel stores to it"
            yield self.require(f"!bytes || tl_is_nested({rank}, shape, strides)", message)

    def entry(self) -> Iterator[str]:
        parameters = "".join(f"{kind} a{slot}, " for kind, slot, _ in self.arguments)
        slots = max(len(variant.plan["slots"]) for variant in self.exported.variants)
        body = [f"int64_t s[{slots + 1}] = {{0}};", "int error = 0, device, capability, status = 0;"]
        for kind, slot, _ in self.arguments:
            is_float = kind in ("float", "double")
            cast = "(int64_t)(uintptr_t)" if kind.endswith("*") else "(int64_t)"
            body.append(f"memcpy(s + {slot}, &a{slot}, sizeof a{slot});" if is_float else f"s[{slot}] = {cast}a{slot};")
        body += ["TL_TRY(cuCtxGetDevice(&device));", "TL_TRY(tl_capability(device, &capability));"]
        body.append("TL_TRY(tl_check(s, &error, device));")
        body += [f"if (!status) status = tl_allocate(s + {entry['slot']}, stream);" for entry in self.workspaces]
        body.append("if (status) {")
        for arch in dict.fromkeys(variant.arch for variant in self.exported.variants):
            versions = capabilities_of(arch)
            body.append(f"}} else if ({versions.start} <= capability && capability < {versions.stop}) {{")
            numbers = [number for number, variant in enumerate(self.exported.variants) if variant.arch == arch]
            body.append("  status = TL_UNFIT;")
            body += [f"  if (status == TL_UNFIT) status = tl_run_{n}(s, &error, device, stream);" for n in numbers]
        body += ["} else {", "  status = TL_WRONG_GPU;", "}"]
        body += [
            f"if (s[{entry['slot']}]) cuMemFreeAsync((uint64_t)s[{entry['slot']}], stream);"
            for entry in self.workspaces
        ]
        yield from (f"int {self.name}({parameters}void* stream) {{", *_indented([*body, "return status;"]), "}")


def _overlap(a: dict[str, Any], b: dict[str, Any]) -> str:
    return f"tl_overlap(s + {a['slot']}, s + {b['slot']})"


def _coincidence(a: dict[str, Any], b: dict[str, Any]) -> str:
    """Whether two tensors have the same element at each index."""

    def strides(entry: dict[str, Any]) -> list[list[Any]]:
        if entry["strides"]:
            return [size["value"] for size in entry["strides"]]
        inner = [entry["shape"][dim + 1 :] for dim in range(len(entry["shape"]))]
        return [[1, *(item for size in sizes for item in (*size["value"], "*"))] for sizes in inner]

    if storage_of(a["dtype"])[0].itemsize != storage_of(b["dtype"])[0].itemsize:
        return "0"
    equal = (_expression([*x, *y, "=="]) for x, y in zip(strides(a), strides(b), strict=True))
    return " && ".join([f"s[{a['slot']}] == s[{b['slot']}]", *equal])


def _tensor_map(item: dict[str, Any], n: int, slot: int, arch: str) -> Iterator[str]:
    dtype, swizzle = TENSOR_MAP_TYPES[item["dtype"]], TENSOR_MAP_SWIZZLES.index(item["swizzle"])
    function = "tl_encode"
    arguments = f"&map{n}, {dtype}, {len(item['shape'])}, s[{slot}], sizes{n}, box{n}, {swizzle}"
    yield f"tl_tensor_map map{n};"
    yield f"const int64_t sizes{n}[] = {_array(item['shape'] + item['strides'])};"
    yield f"const uint32_t box{n}[] = {{{', '.join(map(str, item['box']))}}};"
    if "im2col" in item:
        function, arguments = "tl_encode_im2col", f"{arguments}, lower{n}, upper{n}, steps{n}"
        for kind, name in (("int", "lower"), ("int", "upper"), ("uint32_t", "steps")):
            yield f"const {kind} {name}{n}[] = {{{', '.join(map(str, item['im2col'][name]))}}};"
    yield f"const int fits{n} = {function}({arguments});"
    yield f"TL_REQUIRE(fits{n}, TL_UNFIT);"
    if has_faulty_tensor_maps(arch):
        yield f"tl_mend(&map{n}, {getattr(torch, item['dtype']).itemsize}, {len(item['shape'])}, sizes{n});"


def _launch(launch: dict[str, Any], function: str, plan: dict[str, Any], arch: str) -> Iterator[str]:
    yield from (f"s[{slot}] = {value};" for slot, value in launch["constants"])
    body, arguments = [f"TL_REQUIRE(tl_is_valid_grid(&tl_function_{function}, grid), TL_BAD_GRID);"], []
    for n, item in enumerate(launch["arguments"]):
        arguments.append(f"&map{n}" if isinstance(item, dict) else f"s + {item}")
        if isinstance(item, dict):
            body += _tensor_map(item, n, plan["parameters"][item["parameter"]]["slot"], arch)
    body += [
        f"void* arguments[] = {{{', '.join(arguments) or 0}}};",
        f"TL_TRY(tl_load(&tl_function_{function}, &tl_loaded_{function}, device));",
        "if (launches)",
        f"  TL_TRY(tl_launch(&tl_function_{function}, &tl_loaded_{function}, device, grid, arguments, stream));",
    ]
    yield f"if ({_expression(launch['condition'])}) {{"
    yield from _indented(
        [f"const int64_t grid[] = {_array(launch['grid'])};", "if (tl_has_blocks(grid)) {", *_indented(body), "}"]
    )
    yield from ("}", "TL_TRY(*e);")
