"""Two warp groups take turns at the first gemm of a chain with 64 rows."""

import pytest
import torch

import tilelang
import tilelang.language as T

TURNS = "take turns at the first gemm"
WIDTH, LENGTH = 256, 256


def chain(edit):
    """In small integers: the weights follow a running maximum, which also scales the sums."""
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        Q: T.Tensor((rows, WIDTH), T.float16),
        K: T.Tensor((LENGTH, WIDTH), T.float16),
        Picks: T.Tensor((LENGTH,), T.int32),
        Steps: T.Tensor((4,), T.int32),
        Top: T.Tensor((rows,), T.float32),
        O: T.Tensor((rows, WIDTH), T.float32),
    ):
        with T.Kernel(T.ceildiv(rows, 64), threads=256) as x:
            q, keys = T.alloc_shared((64, WIDTH), T.float16), T.alloc_shared((64, WIDTH), T.float16)
            p = (T.alloc_fragment if edit == "fragment" else T.alloc_shared)((64, 64), T.float16)
            s, o = T.alloc_fragment((64, 64), T.float32), T.alloc_fragment((64, WIDTH), T.float32)
            top, first = T.alloc_fragment((64,), T.float32), T.alloc_fragment((64,), T.float32)
            T.copy(Q[x * 64, 0], q)
            T.clear(o)
            for i in T.Parallel(64):
                first[i] = i % 2 + 1
                top[i] = first[i] - 99
            for k in T.Pipelined(Steps[x % 2] + 3 if edit == "trips" else 4, num_stages=3):
                if edit == "break" and Steps[k] == 0:
                    break
                if edit == "assert":
                    T.device_assert(Steps[k] >= 0)
                if edit != "if" or Steps[k] != 0:
                    if edit == "gather":
                        for i, j in T.Parallel(64, WIDTH):
                            keys[i, j] = K[Picks[k * 64 + i], j]
                    else:
                        T.copy(K[k * 64, 0], keys)
                    T.gemm(q, keys, s, transpose_B=True, clear_accum=True)
                    T.reduce_max(s, top, dim=1, clear=False)
                    for i, j in T.Parallel(64, 64):
                        p[i, j] = T.int32(s[i, j] - top[i]) % 3
                    for i, j in T.Parallel(64, WIDTH):
                        o[i, j] *= first[i] if edit == "invariant" else T.int32(top[i]) % 3 - 1
                    T.gemm(p, keys, o)
                    if edit == "feedback":
                        T.reduce_max(o, top, dim=1)
            T.copy(top, Top[x * 64])
            T.copy(o, O[x * 64, 0])

    return main


def expected(edit, q, keys, picks, steps):
    keys, results = keys[picks.long()] if edit == "gather" else keys, []
    for x, rows in enumerate(q.double().split(64)):
        first = torch.arange(len(rows), device=q.device) % 2 + 1.0
        top, o = first - 99, torch.zeros_like(rows)
        for k in {"if": [0, 2, 3], "break": [0], "trips": range(4 - x % 2)}.get(edit, range(4)):
            tile = keys[k * 64 : k * 64 + 64].double()
            s = rows @ tile.T
            top = torch.maximum(top, s.amax(1))
            o = o * (first if edit == "invariant" else top % 3 - 1)[:, None] + (s - top[:, None]) % 3 @ tile
            top = o.amax(1) if edit == "feedback" else top
        results.append((top, o))
    return [torch.cat(parts).float() for parts in zip(*results, strict=True)]


@pytest.mark.parametrize("edit", ["", "fragment", "if", "break", "trips", "gather", "assert", "invariant", "feedback"])
def test_a_chain_is_right_and_keeps_its_turns(on, edit):
    kernel = on.compile(chain(edit), [-2, -1])
    assert ("depends on the last gemm" if edit == "feedback" else TURNS) in kernel.explain()
    rows = 64 * 301 - 8 if on.target == "cuda" else 64 * 7 - 8 if edit in ("", "trips") else 72
    q, keys = (on.randint(-1, 2, count, WIDTH, dtype=torch.float16) for count in (rows, LENGTH))
    tables = on.randint(0, LENGTH, LENGTH, dtype=torch.int32), torch.tensor([1, 0, 1, 1], device=on.device).int()
    for got, wanted in zip(kernel(q, keys, *tables), expected(edit, q, keys, *tables), strict=True):
        assert torch.equal(got, wanted)


def test_the_switch_shares_the_first_gemm_by_columns():
    for config, wanted in ({}, "m64n64, 4x1"), ({"tl.disable_ping_pong": True}, "m64n32, 4x2"):
        assert wanted in str(tilelang.lower(chain(""), "sim", pass_configs=config).decisions)
