"""Train a small transformer block on the attention and RMSNorm of these examples, under torch.compile."""

import copy

import torch
import torch.nn.functional as F
from flash_attention import attention
from flash_attention_backward import attention_backward
from rms_norm import rms_norm

import tilelang
import tilelang.language as T

BATCH, HEADS, LENGTH, DIM, EPS = 2, 2, 128, 64, 1e-6
WIDTH = HEADS * DIM


@tilelang.jit
def rms_norm_backward(X, weight, dY, eps: T.float32, rows=16):
    """Gives dX, and each block's share of the weight's gradient."""
    M, N = T.dynamic("M"), T.const("N")
    X: T.Tensor((M, N), T.bfloat16)
    weight: T.Tensor((N,), T.bfloat16)
    dY: T.Tensor((M, N), T.bfloat16)
    dX = T.empty((M, N), T.bfloat16)
    shares = T.empty((T.ceildiv(M, rows), N), T.float32)

    with T.Kernel(T.ceildiv(M, rows)) as bx:
        x = T.alloc_fragment((rows, N), T.float32)
        dy = T.alloc_fragment((rows, N), T.float32)
        terms = T.alloc_fragment((rows, N), T.float32)
        scale = T.alloc_fragment((rows,), T.float32)
        overlap = T.alloc_fragment((rows,), T.float32)
        share = T.alloc_fragment((N,), T.float32)

        T.copy(X[bx * rows, 0], x)
        T.copy(dY[bx * rows, 0], dy)
        for i, j in T.Parallel(rows, N):
            terms[i, j] = x[i, j] * x[i, j]
        T.reduce_sum(terms, scale, dim=1)
        for i in T.Parallel(rows):
            scale[i] = T.rsqrt(scale[i] / N + eps)
        for i, j in T.Parallel(rows, N):
            x[i, j] *= scale[i]
            terms[i, j] = dy[i, j] * x[i, j]
        T.reduce_sum(terms, share, dim=0)
        T.copy(share, shares[bx, :])
        for i, j in T.Parallel(rows, N):
            terms[i, j] *= weight[j]
        T.reduce_sum(terms, overlap, dim=1)
        for i, j in T.Parallel(rows, N):
            dX[bx * rows + i, j] = (dy[i, j] * weight[j] - x[i, j] * overlap[i] / N) * scale[i]
    return dX, shares


def register_norm():
    gradients = rms_norm_backward.compile(N=WIDTH).register_op("example::rms_norm_backward")

    def save(ctx, inputs, output):
        x, weight, ctx.eps = inputs
        ctx.save_for_backward(x, weight)

    def backward(ctx, dy):
        dx, shares = gradients(*ctx.saved_tensors, dy, ctx.eps)
        return dx, shares.sum(0).bfloat16(), None

    return rms_norm.compile(N=WIDTH).register_op("example::rms_norm", backward, save)


def register_attention():
    gradients = attention_backward(BATCH, HEADS, LENGTH, DIM, True).register_op("example::attention_backward")

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs, *output)
        ctx.mark_non_differentiable(output[1])

    def backward(ctx, d_out, d_lse):
        return gradients(*ctx.saved_tensors, d_out)

    return attention(BATCH, HEADS, HEADS, LENGTH, DIM, True).register_op("example::attention", backward, save)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.rand(2, WIDTH) + 0.5)
        self.qkv, self.mix = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, norm, attend):
        qkv = self.qkv(norm(x.bfloat16(), self.gains[0].bfloat16(), EPS).float())
        q, k, v = qkv.bfloat16().view(BATCH, LENGTH, 3, HEADS, DIM).permute(2, 0, 3, 1, 4)
        x = x + self.mix(attend(q, k, v)[0].transpose(1, 2).reshape(-1, WIDTH).float())
        return x + self.down(F.gelu(self.up(norm(x.bfloat16(), self.gains[1].bfloat16(), EPS).float())))


def torch_norm(x, weight, eps):
    return F.rms_norm(x.float(), (WIDTH,), weight.float(), eps).bfloat16()


def torch_attend(q, k, v):
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).bfloat16(), None


def train(block, x, target, norm, attend, steps=5):
    """The loss at each step, and the gradients of the first."""
    optimizer, losses, first_gradients = torch.optim.Adam(block.parameters(), lr=3e-3), [], None
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(block(x, norm, attend), target)
        loss.backward()
        first_gradients = first_gradients or [parameter.grad.clone() for parameter in block.parameters()]
        optimizer.step()
        losses.append(loss.item())
    return losses, first_gradients


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block().to(device)
    x, target = torch.randn(2, BATCH * LENGTH, WIDTH, device=device)
    expected, expected_gradients = train(copy.deepcopy(block), x, target, torch_norm, torch_attend)

    compiled = torch.compile(block, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    losses, gradients = train(compiled, x, target, register_norm(), register_attention())

    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert (ours - theirs).norm() < 1e-2 * theirs.norm()
    print(f"The loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, as it does in eager torch.")


if __name__ == "__main__":
    main()
