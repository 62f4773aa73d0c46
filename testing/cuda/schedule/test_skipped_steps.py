"""Loops whose last gemm runs late, and which skip steps or end early."""

import pytest
import torch

import tilelang.language as T

STEPS = 6
# Whether the next step can be found during the gemms.
FORMS = {"if": True, "continue": True, "break": True, "counted": False, "late break": False, "follows the sum": False}


def chain(form):
    @T.prim_func
    def main(
        Q: T.Tensor((128, 64), "float16"),
        K: T.Tensor((STEPS * 64, 64), "float16"),
        Table: T.Tensor((STEPS,), "int32"),
        O: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q = T.alloc_shared((128, 64), "float16")
            keys, values = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, acc = T.alloc_fragment((128, 64), "float32"), T.alloc_fragment((128, 64), "float32")
            weights, seen = T.alloc_fragment((128, 64), "float16"), T.alloc_var("int32")
            T.copy(Q, q)
            T.clear(acc)
            for k in T.Pipelined(STEPS, num_stages=2):
                tile = Table[k]
                if form == "counted":
                    seen += 1
                if form == "continue" and tile < 0:
                    continue
                if form == "break" and tile < 0:
                    break
                before = seen
                if form in ("continue", "break") or tile >= 0:
                    T.copy(K[tile * 64, 0], keys)
                    T.gemm(q, keys, scores, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(128, 64):
                        weights[i, j] = scores[i, j] + (k + tile + before)
                    if form == "follows the sum":
                        seen += tile
                    T.copy(K[k * 64, 0], values)
                    T.gemm(weights, values, acc)
                if form == "late break" and tile == 2:
                    break
            T.copy(acc, O)

    return main


def expected(form, q, keys, table):
    total, seen, tiles = torch.zeros_like(q), 0, keys.split(64)
    for k, tile in enumerate(table):
        seen += form == "counted"
        if tile >= 0:
            total += (q @ tiles[tile].T + (k + tile + seen)) @ tiles[k]
            seen += tile * (form == "follows the sum")
        if (form == "break" and tile < 0) or (form == "late break" and tile == 2):
            break
    return total


@pytest.mark.parametrize("form", FORMS)
def test_each_step_runs_once_with_its_own_values(on, form):
    kernel = on.compile(chain(form), -1)
    q, keys = (on.randint(-1, 2, rows, 64, dtype=torch.float16) for rows in (128, STEPS * 64))
    for table in ([-1] * 6, [5, 4, 3, 1, 2, 0], [-1, -1, 3, -1, 2, 1], [2, -1, -1, -1, -1, -1], [1, 0, -1, -1, -1, 4]):
        got = kernel(q, keys, on.tensor(table, torch.int32))
        assert torch.equal(got, expected(form, q.float(), keys.float(), table))
    assert "the last gemm runs after" in kernel.explain()
    assert ("ahead" in kernel.get_kernel_source()) == FORMS[form]
