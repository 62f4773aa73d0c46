"""A cumsum of one long vector in a single pass, by decoupled look-back (Merrill and Garland, 2016).

Each block scans its tile and publishes the tile's sum. One warp then adds up the sums of the tiles
before it, until it meets one that has already published its whole prefix.

CUDA does not promise that blocks start in order, so each takes the next tile from a counter. Then every tile that a
block waits for belongs to one that is running.
"""

import torch

import tilelang
import tilelang.language as T

# A tile's state and a float's bits share one 64-bit word, so that they are read together.
HAS_SUM, HAS_PREFIX = 1, 2


def packed(state, value):
    return T.int64(T.reinterpret(value, T.uint32)) + (state << 32)


@tilelang.jit(out_idx=[-1])
def vector_cumsum(n, tile=22528, threads=256):
    tiles = tilelang.cdiv(n, tile)

    @T.prim_func
    def vector_cumsum(X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32)):
        states = T.alloc_global((tiles + 1,), T.int64)  # The last is the counter.
        with T.Kernel(T.ceildiv(tiles + 1, 1024)) as bx:
            T.clear(states[bx * 1024 : (bx + 1) * 1024])

        with T.Kernel(tiles, threads=threads):
            x = T.alloc_fragment((tile,), T.float32)
            total = T.alloc_fragment((1,), T.float32)
            carry = T.alloc_shared((1,), T.float32)
            ticket = T.alloc_shared((1,), T.int32)
            lane = T.get_thread_binding()

            if lane == 0:
                ticket[0] = T.atomic_add(states[tiles], 1, return_prev=True)
            bx = T.max(0, T.min(ticket[0], tiles - 1))  # The bounds spare the copies their tests.

            T.copy(X[bx * tile], x)
            T.reduce_sum(x, total, dim=0)
            own = total[0]
            if lane == 0:
                T.atomic_store(states[bx], packed(HAS_SUM, own), memory_order="relaxed")
            T.cumsum(x)

            if lane < 32:
                before = T.alloc_var(T.float32)
                nearest = T.alloc_var(T.int32, init=bx - 1)
                while nearest >= 0:
                    word = T.alloc_var(T.int64, init=T.if_then_else(nearest >= lane, 0, HAS_PREFIX << 32))
                    while word == 0:
                        word = T.atomic_load(states[nearest - lane], memory_order="relaxed")
                    stop = T.warp_reduce_min(lane if word >> 32 == HAS_PREFIX else 32)
                    before += T.warp_reduce_sum(T.reinterpret(T.uint32(word), T.float32) if lane <= stop else 0.0)
                    nearest = nearest - 32 if stop == 32 else -1
                if lane == 0:
                    T.atomic_store(states[bx], packed(HAS_PREFIX, before + own), memory_order="relaxed")
                    carry[0] = before

            for i in T.Parallel(tile):
                Y[bx * tile + i] = carry[0] + x[i]

    return vector_cumsum


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Small integers keep every partial sum exact.
    x = torch.randint(-4, 5, (300_001,), device=device).float()
    assert torch.equal(vector_cumsum(len(x), 4096, 256)(x), x.cumsum(0))
    print("The single-pass cumsum matches torch.")


if __name__ == "__main__":
    main()
