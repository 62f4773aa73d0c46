"""The k largest values of each row and their columns, for a small k such as a router's."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def top_k(X, k, rows=4):
    """Of equal values, the one in the lowest column comes first. X holds no NaN."""
    M = T.dynamic("M")
    N = T.const("N")
    X: T.Tensor((M, N), T.float32)
    values, columns = T.empty((M, k), T.float32), T.empty((M, k), T.int32)
    assert k <= N

    with T.Kernel(T.ceildiv(M, rows), threads=128) as bx:
        x = T.alloc_fragment((rows, N), T.float32)
        place, candidates = T.alloc_fragment((rows, N), T.int32), T.alloc_fragment((rows, N), T.int32)
        best, chosen = T.alloc_fragment((rows,), T.float32), T.alloc_fragment((rows,), T.int32)

        for i, j in T.Parallel(rows, N):
            x[i, j], place[i, j] = X[bx * rows + i, j], j
        for rank in T.serial(k):
            T.reduce_max(x, best, dim=1)
            for i, j in T.Parallel(rows, N):
                candidates[i, j] = place[i, j] if x[i, j] == best[i] else N
            T.reduce_min(candidates, chosen, dim=1)
            # A taken element also loses its place, or it could tie with a real -inf and be taken again.
            for i, j in T.Parallel(rows, N):
                if j == chosen[i]:
                    x[i, j], place[i, j] = -T.infinity(T.float32), N
            for i in T.Parallel(rows):
                values[bx * rows + i, rank], columns[bx * rows + i, rank] = best[i], chosen[i]
    return values, columns


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, k = torch.randn(37, 200, device=device), 8
    x[0] = x[0].round()
    x[1, 3:] = -torch.inf
    expected = x.sort(descending=True, stable=True)
    values, columns = top_k(x, k)
    assert torch.equal(values, expected.values[:, :k])
    assert torch.equal(columns.long(), expected.indices[:, :k])
    print("Top-k matches torch.")


if __name__ == "__main__":
    main()
