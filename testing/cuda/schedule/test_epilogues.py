"""An epilogue's loads and stores are made during main loops, and give the same values."""

import pytest
import torch

import tilelang
import tilelang.language as T

STORED, LOADED, ADDED = "store: made during the next tile's loop", "loaded during the loop", "added after the loop"
OFF = {"tl.disable_epilogue_overlap": True}


def product(epilogue, steps, rows=None, width=256, out="float16"):
    M, N, K = rows or T.dynamic("M"), 3 * width, 64 * max(steps, 1)

    @T.prim_func
    def main(
        A: T.Tensor((M, K), T.float16),
        B: T.Tensor((N, K), T.float16),
        R: T.Tensor((M, N), T.float16),
        Stop: T.Tensor((2,), T.int32),
        C: T.Tensor((M, N), out),
    ):
        with T.Kernel(3, T.ceildiv(M, 128), threads=256) as (x, y):
            a, b = T.alloc_shared((128, 64), T.float16), T.alloc_shared((width, 64), T.float16)
            acc = T.alloc_fragment((128, width), T.float32)
            if y != Stop[1] if epilogue == "some tiles" else True:
                if epilogue in ("accumulate", "rescaled"):
                    T.copy(C[y * 128, x * width], acc)
                else:
                    T.clear(acc)
                if epilogue == "scratch":
                    for i, j in T.Parallel(128, width):
                        C[y * 128 + i, x * width + j] = R[y * 128 + i, x * width + j]
                for k in T.Pipelined(steps, num_stages=4):
                    if epilogue == "break" and k >= Stop[0]:
                        break
                    T.copy(A[y * 128, k * 64], a)
                    T.copy(B[x * width, k * 64], b)
                    T.gemm(a, b, acc, transpose_B=True)
                    if epilogue == "rescaled":
                        for i, j in T.Parallel(128, width):
                            acc[i, j] = -acc[i, j]
                if epilogue in ("residual", "break"):
                    for i, j in T.Parallel(128, width):
                        acc[i, j] += R[y * 128 + i, x * width + j]
                if epilogue == "scratch":
                    for i, j in T.Parallel(128, width):
                        acc[i, j] += C[y * 128 + i, x * width + j]
                T.copy(acc, C[y * 128, x * width])
                if epilogue == "release":
                    T.sync_threads()
                    if T.get_thread_binding() == 0:
                        T.atomic_add(Stop[0], 1, memory_order="release")

    return main


def check(on, epilogue, steps, rows=None, config=None, **options):
    kernel = on.compile(
        product(epilogue, steps, rows, **options), pass_configs={"tl.disable_retiling": True} | (config or {})
    )
    M, N = rows or (128 * 150 if on.target == "cuda" else 128 * 4) + 40, 3 * options.get("width", 256)
    a, b, r = (on.randint(-2, 3, *shape, dtype=torch.float16) for shape in ((M, 64 * steps), (N, 64 * steps), (M, N)))
    c = on.randint(-2, 3, M, N, dtype=getattr(torch, options.get("out", "float16")))
    depth = 64 * (1 if epilogue == "break" else steps)
    expected = a[:, :depth].float() @ b[:, :depth].float().T
    expected += r if epilogue in ("residual", "break", "scratch") else 0
    expected += c if epilogue in ("accumulate", "rescaled") else 0
    if epilogue == "some tiles":
        expected[256:384] = c[256:384]
    kernel(a, b, r, on.tensor([1, 2], torch.int32), c)
    assert torch.equal(c.float(), -expected if epilogue == "rescaled" else expected)
    return {text for text in (STORED, LOADED, ADDED) if text in kernel.explain()}


@pytest.mark.parametrize(
    ("epilogue", "steps", "expected"),
    [
        ("plain", 5, {STORED}),
        ("plain", 2, {STORED}),
        ("some tiles", 2, {STORED}),
        ("residual", 13, {STORED, LOADED}),
        ("accumulate", 3, {STORED, LOADED, ADDED}),
        ("break", 4, {STORED, LOADED}),
        ("scratch", 3, {STORED}),
        ("release", 2, set()),
        ("rescaled", 1, set()),
    ],
)
def test_persistent_blocks_overlap_what_nothing_waits_for(on, epilogue, steps, expected):
    assert check(on, epilogue, steps) == expected


def test_a_single_wave_loads_its_residual_during_the_loop(on):
    assert check(on, "residual", 9, rows=100) == {LOADED}


def test_a_result_that_would_not_fit_the_registers_is_stored_at_once(on):
    assert check(on, "residual", 2, out="float32") == {LOADED}


def test_the_switch_keeps_the_epilogue_in_place(on):
    assert check(on, "accumulate", 2, config=OFF) == set()


@pytest.mark.parametrize("epilogue", ["plain", "accumulate"])
def test_the_pieces_cost_no_spills_and_leave_the_gemms_in_flight(epilogue):
    kernel = tilelang.compile(product(epilogue, 64), target="cuda -arch=sm_90a")
    assert "spills: 0 bytes" in kernel.explain() and "none stays in flight" not in kernel.explain()


def test_without_room_for_staging_a_lane_stores_16_bytes(on):
    @T.prim_func
    def main(
        A: T.Tensor((100, 448), T.float16), B: T.Tensor((128, 448), T.float16), C: T.Tensor((100, 128), T.float16)
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 448), T.float16), T.alloc_shared((128, 448), T.float16)
            acc = T.alloc_fragment((128, 128), T.float32)
            T.copy(A[0, 0], a)
            T.copy(B, b)
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C[0, 0])

    kernel = on.compile(main, [-1])
    a, b = (on.randint(-2, 3, rows, 448, dtype=torch.float16) for rows in (100, 128))
    assert torch.equal(kernel(a, b).float(), a.float() @ b.float().T)
    assert "no TMA, as shared memory is short" in kernel.explain() and "`C`: 16-byte accesses" in kernel.explain()
