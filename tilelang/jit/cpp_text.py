"""What the C++ text that a program brings shows of its functions. Where it is unclear, a function may write."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

_CUDA = "".join(f"T __ld{hint}(const T*) {{}}" for hint in ("g", "ca", "cg", "cs", "lu", "cv")) + (
    "void* memcpy(void*, const void*, size_t) {} void* __cvta_global_to_generic(size_t at) { return (void*)at; }"
)
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*"')
_COMMENT_OR_STRING = re.compile(rf"//[^\n]*|/\*.*?\*/|({_STRING.pattern})", re.DOTALL)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
_PARAMETERS = r"\(((?:[^()]|\([^()]*\))*)\)"
_TO_CONST = re.compile(r"[^*]*\bconst\b[^*]*[*\[][^*]*")
_INDIRECTION = r"(?:[*&](?:\s*(?:const|volatile|__restrict\w*))*|\(\s*[*&]\s*\)\s*\[[^;()]*\])\s*"
_POINTER_CAST = re.compile(
    rf"(?:_cast\s*<([^();]*){_INDIRECTION}>\s*\(|\(([\w:<>,\s*]+){_INDIRECTION}\))\s*(&\w+\s*[^\w\s[-]|\w*)"
)
_POINTER_ALIAS = re.compile(
    r"\busing\s+(\w+)\s*=(?![^;*]*\bconst\b)[^;]*\*|\btypedef(?![^;*]*\bconst\b)[^;]*\*[^;]*?(\w+)\s*;"
)
_REFERENCE = re.compile(r"[\w>]\s*&+\s*(\w+)\s*(?:[=,:]|$)")
_STORING_PTX = re.compile(r'\bR"|"\s*(?:st|red|atom)\.')  # A raw string is not read, and a macro may hold the address.
_HARMLESS_PTX = re.compile(r"[^[]*$|\W*(@!?\w+\s+)?(ld|ldu|ldmatrix|prefetch|cp\.async\.(c[ag]|bulk\.prefetch))\.")
_MACRO = re.compile(r"#[ \t]*define[ \t]+(\w+)(?:\\\n|.)*")
_HEAD = re.compile(
    rf"\b(?=(?:(?:struct|class)\s+(\w+)\b|(\w+)\s*(?:<[^;{{}}()]*>\s*)?{_PARAMETERS})"
    rf"(?:[^;{{}}()]|{_PARAMETERS})*(\{{))"
)
# The thread's index, and what the threads of a warp or a block do together: in C++, and then in PTX.
_BY_THREAD = re.compile(
    r"\b(threadIdx|thread_rank|__(shfl\w*|ballot|any|all|uni|match_\w+|reduce_\w+)_sync|__activemask|__syncthreads\w*)\b"
    r"|%(tid|laneid|warpid|lanemask_\w+)\b|\b(shfl|vote|redux|elect|match\.a..|bar(rier)?(\.cta)?)\.(sync|red)\b"
)
_KEYWORDS = {"if", "constexpr", "for", "while", "switch", "return", "else", "do"}


class CppText:
    def __init__(self, source: str, flags: Sequence[str]) -> None:
        self.text = _COMMENT_OR_STRING.sub(r" \1", "\n".join([_CUDA, *_with_headers(source, flags)]))
        self.code = _STRING.sub(lambda string: " " * len(string[0]), self.text)
        """The same with blanks for strings."""

    def takes_const(self, function: str, position: int) -> bool:
        """Whether every overload takes a pointer to const there."""
        name = _plain_name(function)
        # A declaration has a type before the name, and a call does not.
        declarations = re.finditer(rf"(\b\w+\s|[*&>])\s*{re.escape(name)}\s*{_PARAMETERS}", self.code)
        found: list[str] = []
        for items in (_split(match[2]) for match in declarations if match[1].strip() not in _KEYWORDS):
            found += items[position : position + 1] or (items[-1:] if "..." in items[-1] else [])
        return bool(name and found) and all(map(_TO_CONST.fullmatch, found))

    def respects_const(self, function: str) -> bool:
        """Whether neither it nor anything that it names could store through a pointer to const, by a cast or in PTX."""
        aliases = {name for groups in _POINTER_ALIAS.findall(self.code) for name in groups}
        return _plain_name(function) in self._definitions and not any(
            _may_drop_const(self.code[extent], parameters)
            or _may_store_in_ptx(self.text[extent])
            or not aliases.isdisjoint(_words(self.code[extent]))
            for parameters, extent in self._reached(function)
        )

    def only_reads(self, function: str, position: int) -> bool:
        return self.takes_const(function, position) and self.respects_const(function)

    def acts_by_thread(self, function: str) -> bool:
        """Whether it, or anything that it names, reads the thread's index or meets other threads."""
        texts = (self.text[extent] for _, extent in self._reached(function))
        return bool(_BY_THREAD.search(function)) or any(map(_BY_THREAD.search, texts))

    @property
    def reads_grid(self) -> bool:
        return re.search(r"\b(blockIdx|gridDim|n?ctaid)\b", self.text) is not None

    def _reached(self, function: str) -> Iterator[tuple[str, slice]]:
        """Its definitions, and those of all that they name."""
        names = [_plain_name(function)]
        seen = {*names, *_KEYWORDS}
        for name in names:
            for parameters, extent in self._definitions.get(name, ()):
                yield parameters, extent
                new = _words(self.code[extent]) - seen
                names += new
                seen |= new

    @cached_property
    def _definitions(self) -> dict[str, list[tuple[str, slice]]]:
        """The parameters and the extent of the functions, classes and macros of each name."""
        ends: dict[int, int] = {}
        opened: list[int] = []
        for brace in re.finditer("[{}]", self.code):
            if brace[0] == "{":
                opened.append(brace.end())
            elif opened:
                ends[opened.pop()] = brace.end()
        found = defaultdict(list)
        for macro in _MACRO.finditer(self.code):
            found[macro[1]].append(("", slice(*macro.span())))
        for head in _HEAD.finditer(self.code):
            found[head[1] or head[2]].append((head[3] or "", slice(head.end(5), ends.get(head.end(5)))))
        return dict(found)


def _words(code: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", code))


def _plain_name(function: str) -> str:
    return function.partition("<")[0].rpartition("::")[2].strip()


def _may_drop_const(code: str, parameters: str) -> bool:
    """Whether it makes a mutable pointer or reference of anything but a mutable parameter or a variable's address."""
    pointers = (item for item in _split(parameters) if "*" in item and not _TO_CONST.fullmatch(item))
    mutable = {word for item in pointers for word in re.findall(r"\w+", item)[-1:]}
    references = {*_REFERENCE.findall(parameters), *_REFERENCE.findall(code)}

    def is_mutable(operand: str) -> bool:
        return operand[1:-1].strip() not in references if "&" in operand else operand in mutable

    return any(
        "const" not in (named + plain).split() and not is_mutable(operand)
        for named, plain, operand in _POINTER_CAST.findall(code)
    )


def _may_store_in_ptx(text: str) -> bool:
    literals = (run[0] for run in re.finditer(rf"(?:{_STRING.pattern}\s*)+", text))
    instructions = (item for literal in literals for item in re.sub(r'"\s*"|\\[nt]', "", literal).split(";"))
    return bool(_STORING_PTX.search(text)) or not all(map(_HARMLESS_PTX.match, instructions))


def _split(parameters: str) -> list[str]:
    while _BRACKETS.search(parameters):
        parameters = _BRACKETS.sub("", parameters)
    return parameters.split(",")


def _with_headers(source: str, flags: Sequence[str]) -> Iterator[str]:
    """The source, and each header of the user's that it includes."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    forced = [f"#include {flag.partition('=')[2]}" for flag in flags if flag.startswith("-DTL_INCLUDE_")]
    pending, seen = [("\n".join([*forced, source]), Path())], set[Path]()
    while pending:
        text, home = pending.pop()
        yield text
        for name in _INCLUDE.findall(text):
            file = next(filter(os.path.isfile, (folder / name for folder in (home, *folders))), None)
            if file is not None and file.resolve() not in seen:
                seen.add(file.resolve())
                pending.append((file.read_text(errors="replace"), file.parent))
