"""2-D convolution as a GEMM whose left matrix, the unfolded image, is never written out."""

import torch

import tilelang
import tilelang.language as T


@tilelang.jit
def conv2d(X, W, stride=1, pad=0, dilation=1, block_M=128, block_N=64, block_K=32):
    """X is (batch, height, width, channels), and W is (taps, taps, channels, filters)."""
    batch, height, width, channels, taps, filters = T.const("batch, height, width, channels, taps, filters")
    X: T.Tensor((batch, height, width, channels), T.float16)
    W: T.Tensor((taps, taps, channels, filters), T.float16)
    rows, columns = ((size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1 for size in (height, width))
    Y = T.empty((batch, rows, columns, filters), T.float16)
    pixels, depth = batch * rows * columns, taps * taps * channels

    with T.Kernel(T.ceildiv(filters, block_N), T.ceildiv(pixels, block_M), threads=128) as (bx, by):
        weights, outputs = T.reshape(W, (depth, filters)), T.reshape(Y, (pixels, filters))
        patches = T.alloc_shared((block_M, block_K), T.float16)
        w = T.alloc_shared((block_K, block_N), T.float16)
        sums = T.alloc_fragment((block_M, block_N), T.float32)

        T.clear(sums)
        for k in T.Pipelined(T.ceildiv(depth, block_K), num_stages=3):
            T.im2col(X, patches, by, k, taps, stride, dilation, pad)
            T.copy(weights[k * block_K, bx * block_N], w)
            T.gemm(patches, w, sums)
        T.copy(sums, outputs[by * block_M, bx * block_N])
    return Y


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for channels, options in ((64, (1, 1, 1)), (24, (2, 2, 2))):
        x, w = (torch.randn(shape).half() for shape in ((2, 11, 9, channels), (3, 3, channels, 72)))
        expected = torch.conv2d(x.float().permute(0, 3, 1, 2), w.float().permute(3, 2, 0, 1), None, *options)
        result = conv2d(x.to(device), w.to(device), *options).cpu()
        torch.testing.assert_close(result.float(), expected.permute(0, 2, 3, 1), rtol=1e-3, atol=1e-3)
    print("The convolution matches torch.")


if __name__ == "__main__":
    main()
