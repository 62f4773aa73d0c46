"""Source as people keep it compiles the same, and any name stays a name in the emitted code."""

import copy
import importlib
import linecache
import pickle
import runpy
import sys

import pytest

import tilelang
import tilelang.language as T
from tilelang.errors import LanguageError
from tilelang.jit.fingerprint import fingerprint

PROGRAM = """\
import tilelang.language as T

def make(n):
    @T.prim_func
    def main(X: T.Tensor(n), Y: T.Tensor(n)):
        '''A docstring
that is not indented.'''
        with T.Kernel(1) as b:
            for i in T.Parallel(n):
                Y[i] = X[i] * \\
  2
    return main
"""
IN_A_CLASS = "class Factory:\n" + "".join(f"    {line}\n" for line in PROGRAM.split("\n")[2:]) + "make = Factory.make\n"
FORMS = {
    "crlf": PROGRAM.replace("\n", "\r\n").encode(),
    "tabs": PROGRAM.replace("    ", "\t").encode(),
    "bom": PROGRAM.encode("utf-8-sig"),
    "latin-1": ("# coding: latin-1\n# é\n" + PROGRAM).encode("latin-1"),
    "form feed": ("\f\n# \u2028\n" + PROGRAM).encode(),
    "in a class": ("import tilelang.language as T\n" + IN_A_CLASS).encode(),
    "postponed annotations": ("from __future__ import annotations\n" + PROGRAM.replace("l(n)", "l(8)")).encode(),
}


def code_of(make):
    source = tilelang.lower(make(8), "sim").kernel_source
    return [line for line in source.split("\n") if not line.lstrip().startswith("//")]


def run_cell(text, name):
    """Run text as a notebook does: from no file, but registered with linecache."""
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope = {}
    exec(compile(text, name, "exec"), scope)
    return scope


@pytest.mark.parametrize("form", FORMS)
def test_files_and_notebook_cells_compile_alike(form, tmp_path):
    path = tmp_path / "my kernels é.py"
    path.write_bytes(FORMS[form])
    assert code_of(runpy.run_path(str(path))["make"]) == code_of(run_cell(PROGRAM, "<cell-1>")["make"])


def test_a_cell_may_hold_notebook_syntax_elsewhere():
    scope = run_cell(PROGRAM, "<cell-2>")
    linecache.cache["<cell-2>"][2].append("%timeit make(8)\n")
    assert code_of(scope["make"]) == code_of(run_cell(PROGRAM, "<cell-1>")["make"])


def test_missing_source_is_said():
    scope = {}
    exec(PROGRAM, scope)
    with pytest.raises(LanguageError, match="source of `main` is not available"):
        scope["make"](8)


def test_an_eager_kernel_without_source_says_so():
    with pytest.raises(LanguageError, match="source of `fill` is not available"):
        exec("@tilelang.jit\ndef fill(X):\n    with T.Kernel(1):\n        T.fill(X, 1)", {"tilelang": tilelang, "T": T})


def test_the_kernel_is_the_one_that_was_imported(tmp_path, monkeypatch):
    def edit(name, factor):
        (tmp_path / f"{name}.py").write_text(PROGRAM.replace("  2\n", f"  {factor}\n"))

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    edit("built_before", 3), edit("never_built", 3)
    monkeypatch.syspath_prepend(tmp_path)
    built, unbuilt = map(importlib.import_module, ("built_before", "never_built"))
    built.make(8)
    edit("built_before", 45), edit("never_built", 45)
    linecache.checkcache()
    assert "T.float32(3.0)" in str(built.make(8))
    with pytest.raises(LanguageError, match="edited after it was imported"):
        unbuilt.make(8)
    assert "T.float32(45.0)" in str(importlib.reload(built).make(8))
    edit("built_before", 678)
    assert "T.float32(678.0)" in str(importlib.reload(built).make(8))


def test_a_function_and_a_size_survive_copying_and_pickling():
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n, 16), T.float16), scale: T.float32, C: T.Tensor((n, n))):
        with T.Kernel(T.ceildiv(n, 16), prelude="// a long enough line of text") as b:
            a, c = T.alloc_shared((16, 16), T.float16), T.alloc_fragment((16, 16), T.float32)
            T.annotate_layout({a: tilelang.layout.make_swizzled_layout(a)})
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[b * 16 + k, 0], a)
                T.gemm(a, a, c, clear_accum=k == 0)
            for i, j in T.Parallel(16, 16):
                T.atomic_add(C[b * 16 + i, j], T.exp(c[i, j]) * scale if i != j else -1.5)

    renamed = main.with_attr("global_symbol", "other")
    for func in (main, renamed):
        assert {fingerprint(other) for other in (func, copy.deepcopy(func), pickle.loads(pickle.dumps(func)))} == {
            fingerprint(func)
        }
    assert code_of(lambda _: pickle.loads(pickle.dumps(main))) == code_of(lambda _: main)
    assert copy.deepcopy(n).same_as(n) and pickle.loads(pickle.dumps(n + 1)).a.name == "n"
    for node in (
        n.asobject(),
        (n * 2).a,
        main.params[0],
        main.params,
        n.ty,
        main.body,
        tilelang.tvm.IRModule({"main": main}),
    ):
        assert str(pickle.loads(pickle.dumps(node))) == str(copy.deepcopy(node)) == str(node)


def test_keywords_and_other_alphabets_as_names(on):
    template = T.dynamic("template")

    @T.prim_func
    def switch(double: T.Tensor(template), 权重: T.Tensor(template), int32_t: T.int32, new: T.Tensor(template)):
        with T.Kernel(template, threads=1, name="if-then") as blockIdx:
            register = T.alloc_shared(1, T.float32)
            tl = T.alloc_var(T.float32, 权重[blockIdx])
            größe = double[blockIdx]  # A comment that ends in a backslash \
            for auto in T.serial(int32_t):
                __device__ = größe * auto
                tl += __device__
            register[0] = tl
            new[blockIdx] = register[0]

    result = on.compile(switch, -1)(on.tensor([1.0, 2.0]), on.tensor([10.0, 20.0]), 3)
    assert result.tolist() == [13, 26]
    assert tilelang.compile(switch, -1, target={"kind": "cuda", "arch": "sm_90a"}).get_kernel_source()


def test_buffers_get_their_names_from_any_form_of_assignment():
    names = []

    def tile():
        return T.alloc_shared((4,), "int32")

    @T.macro
    def pair():
        inner = tile()
        return inner, tile()

    @T.prim_func
    def main():
        with T.Kernel(1):
            a, b = (tile() for _ in range(2))
            [c, (d, e)] = [tile(), (T.alloc_var("int32"), tile())]
            f, *rest = [tile() for _ in range(3)]
            count, g = (lambda: (3, tile()))()
            h, i = pair()
            j = T.view(a, (2, 2)) if count else None
            k = a
            for buffer in (a, b, c, d, e, f, *rest, g, h, i, j, k):
                names.append(buffer.source.name if buffer is d else buffer.name)

    assert names == ["a", "b", "c", "d", "e", "f", "rest_0", "rest_1", "g", "inner", "i", "j", "a"]


INNER_MACROS = """\
import tilelang.language as T

@T.prim_func
def main(X: T.Tensor((8,), "int32")):
    with T.Kernel(1):
        @T.macro
        def outer(value):
            @T.macro
            def inner(i):
                X[i] = value + i

            for i in T.Parallel(8):
                inner(i)

        outer(3)
"""


def test_an_imported_kernel_defines_its_own_macros(on, tmp_path, monkeypatch):
    (tmp_path / "inner_macros.py").write_text(INNER_MACROS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "inner_macros", raising=False)
    assert on.compile(importlib.import_module("inner_macros").main, -1)().tolist() == list(range(3, 11))
