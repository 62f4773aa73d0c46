"""torch.compile keeps graphs on disk. A later process, with an edited kernel, must not get an earlier one's."""

import os
import subprocess
import sys

PROGRAM = """
import sys

import torch

import tilelang
import tilelang.language as T

factor, dtype = int(sys.argv[1]), sys.argv[2]


def scale(factor, dtype="float32", out_idx=None):
    @T.prim_func
    def scale(X: T.Tensor(8), Y: T.Tensor(8, dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                Y[i] = X[i] * factor

    return tilelang.compile(scale, out_idx, target="sim")


gradient = scale(factor, out_idx=1)
named_gradient = scale(factor).register_op("edited::named_gradient")
writes = scale(factor).register_op("edited::writes")
retyped = scale(1, dtype, 1).register_op("edited::retyped")
unchanged = scale(1, out_idx=1).register_op("edited::unchanged", lambda ctx, grad: gradient(grad))


@tilelang.jit(target="sim")
def eager_gradient(X):
    X: T.Tensor(8)
    Y = T.empty(8, "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(8):
            Y[i] = X[i] * factor
    return Y


def written_gradient(grad):
    named_gradient(grad, result := torch.empty_like(grad))
    return result


def own_operator(name, backward):
    op = torch.library.custom_op(f"own::{name}", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: backward(grad))
    return getattr(torch.ops.own, name)


x, y = torch.arange(8.0), torch.zeros(8)
# The user's own operators come first, as tracing a named one turns AOTAutograd's cache off.
backwards = {"plain": gradient, "eager": eager_gradient, "named": written_gradient}
for op in (*map(own_operator, backwards, backwards.values()), unchanged):
    leaf = x.clone().requires_grad_()
    torch.compile(lambda x: op(x), fullgraph=True)(leaf).backward(x)
    assert torch.equal(leaf.grad, x * factor)
    assert torch._inductor.config.fx_graph_cache
torch.compile(lambda x, y: writes(x, y), fullgraph=True)(x, y)
assert torch.equal(y, x * factor)
assert torch.equal(torch.compile(lambda x: retyped(x).view(torch.float32), fullgraph=True)(x), retyped(x).view(x.dtype))
"""


def test_an_operator_follows_its_edited_kernels(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    env["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Probing the CPU takes most of the time.
    for arguments in (("2", "float32"), ("3", "float16")):
        command = [sys.executable, tmp_path / "program.py", *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert any((tmp_path / "graphs" / "fxgraph").iterdir())
