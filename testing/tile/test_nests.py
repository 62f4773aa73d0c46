"""Nests, carried values and run-time branches in the value style."""

import collections
import math
import random
import runpy
import types

import pytest
import torch

import tilelang.language as T
from tilelang import tile
from tilelang.errors import CompileError


def test_carries_update_at_once_and_earlier_copies_keep_their_value(on):
    @tile.kernel(target=on.target)
    def main(X, Out, steps: T.int32):
        for _ in tile.parallel(1):
            a, b = X[(0, 0), (8, 8)], X[(8, 0), (8, 8)]
            first, turned, pair, count = a, a, [a, 0.5], 0
            for _ in tile.serial(steps):
                a, b = b, a + b
                turned = turned.T + tile.iota(8)
                pair = [pair[0] * pair[1], pair[1] + 1]
                count += 2
            for row, value in enumerate((a, b, first, turned, pair[0] + count)):
                Out((row, 0, 0), (8, 8)).store(value)

    x, out = on.randn(16, 8), on.zeros(5, 8, 8)
    for steps in (0, 1, 5):
        main(x, out, steps)
        a, b, turned, product = x[:8], x[8:], x[:8], x[:8]
        for step in range(steps):
            a, b, turned, product = b, a + b, turned.T + on.tensor(range(8)), product * (step + 0.5)
        torch.testing.assert_close(out, torch.stack([a, b, x[:8], turned, product + 2 * steps]))


def test_scalars_carry_whole_reductions_in_any_container(on):
    State = collections.namedtuple("State", "peak total")

    @tile.kernel(target=on.target)
    def main(X):
        rows, _ = X.shape
        Out = tile.empty((rows, 2))
        for row in tile.parallel(rows):
            state, counts = State(-math.inf, 0.0), {"mixed": tile.zeros((), "int32")}
            for start in tile.pipeline(0, X.shape[1], 32):
                x, _ = X((row, start), 32).load(-math.inf), None
                peak = tile.maximum(state.peak, tile.max(x))
                state = State(peak, state.total * tile.exp(state.peak - peak) + tile.sum(tile.exp(x - peak)))
                if tile.max(x) > 0 and not tile.min(x) > 0:
                    counts = {"mixed": counts["mixed"].item() + 1}
            Out.at(row, 0).store(state.peak + tile.log(state.total))
            Out.at(row, 1).store(counts["mixed"])
        return Out

    x = on.randn(3, 96)
    x[1, :32], x[2, 32:] = 1, -1
    torch.testing.assert_close(main(x), torch.stack([x.logsumexp(1), on.tensor([3.0, 2.0, 1.0])], 1))


def test_reduce_policies_and_pipeline_bounds(on):
    @tile.kernel(target=on.target)
    def main(X):
        Out = tile.empty((3, 32))
        for _ in tile.parallel(1):
            for row, policy in enumerate(("fold_left", "fold_right")):
                value = tile.zeros(32)
                for i, j in tile.reduce((2, 4), policy=policy):
                    value = value * 0.5 + X[(i * 4 + j, 0), (32,)]
                Out((row, 0), (32,)).store(value)
            value = tile.zeros(32)
            for i in tile.pipeline(1, 8, 3, num_stages=3):
                value = value * 0.5 + X[(i, 0), (32,)]
            Out((2, 0), (32,)).store(value)
        return Out

    x = on.randn(8, 32)
    weights = 0.5 ** on.tensor(range(8))
    torch.testing.assert_close(main(x), torch.stack([weights.flip(0) @ x, weights @ x, x[1] / 4 + x[4] / 2 + x[7]]))


def test_a_pipeline_sees_what_earlier_iterations_stored(on):
    @tile.kernel(target=on.target)
    def main(X):
        for _ in tile.parallel(1):
            for i in tile.pipeline(5, num_stages=3):
                X((i + 1, 0, 0), (16, 16)).store(X[(i, 0, 0), (16, 16)].T * 2)

    x = on.randn(6, 16, 16)
    expected = torch.stack([(x[0].T if step % 2 else x[0]) * 2**step for step in range(6)])
    main(x)
    assert torch.equal(x, expected)


@pytest.mark.hopper
def test_a_pipeline_may_load_more_than_shared_memory_holds(on):
    @tile.kernel(target=on.target)
    def main(X):
        for _ in tile.parallel(1):
            for i in tile.pipeline(2):
                X((i, 0, 0), (128, 256)).store(X[(2, i * 128, 0), (128, 256)] + X[(3, i * 128, 0), (128, 256)])

    x = on.randn(4, 256, 256)
    main(x)
    assert torch.equal(x[:2, :128].flatten(0, 1), x[2] + x[3])


def test_grids_of_any_rank_nested_nests_and_two_launches(on):
    @tile.kernel(target=on.target)
    def main(X, Sums):
        for a, b, c, d in tile.parallel(*X.shape[:4]):
            for e in tile.parallel(2):
                X((a, b, c, d, e * 4), (4,)).store(a * 1000 + b * 100 + c * 10 + d + e / 2.0)
        for a in tile.parallel(2, threads=96):
            Sums.at(a).store(tile.sum(X[(a, 0, 0, 0, 0), X.shape[1:]]))

    x, sums = on.zeros(2, 3, 2, 4, 8), on.zeros(2)
    main(x, sums)
    a, b, c, d, e = torch.meshgrid(*(on.tensor(range(size)) for size in x.shape), indexing="ij")
    assert torch.equal(x, a * 1000 + b * 100 + c * 10 + d + e // 4 / 2)
    assert torch.equal(sums, x.flatten(1).sum(1))


def test_while_and_helpers_with_nests(on):
    @tile.function
    def halved_until_below(x, limit):
        steps = 0
        while tile.max(abs(x)) >= limit:
            x, steps = x / 2, steps + 1
        return x, steps

    @tile.kernel(target=on.target)
    def main(X, Steps):
        for row in tile.parallel(X.shape[0]):
            x, steps = halved_until_below(X[(row, 0), (40,)], 1.0)
            X((row, 0), (40,)).store(x)
            Steps.at(row).store(steps)

    x, steps = on.randn(4, 40) * on.tensor([[0.01], [1], [30], [1000]]), on.zeros(4)
    expected = (x.abs().amax(1).log2().floor() + 1).clamp(min=0)
    halved = x / 2 ** expected[:, None]
    main(x, steps)
    assert torch.equal(steps, expected)
    assert torch.equal(x, halved)


def random_block(generator, depth, in_loop):
    """Statements that mean the same on tiles and on torch tensors."""

    def name():
        return generator.choice("abcd")

    def condition():
        return f"(n + flag) % {generator.choice((2, 3))} == 0"

    lines = []
    for _ in range(generator.randint(2, 4)):
        kind = generator.random()
        if kind < 0.35 and depth:
            is_loop = kind < 0.2
            lines.append(
                f"for i{depth} in serial(flag + {generator.randint(0, 2)}):" if is_loop else f"if {condition()}:"
            )
            lines += [f"    {line}" for line in random_block(generator, depth - 1, in_loop or is_loop)]
            if not is_loop and generator.random() < 0.6:
                lines += ["else:", *(f"    {line}" for line in random_block(generator, depth - 1, in_loop))]
        elif kind < 0.45 and in_loop:
            lines += [f"if {condition()}:", f"    {generator.choice(('break', 'continue'))}"]
        else:
            x, y, z = name(), name(), name()
            choices = [
                f"{x} = {y}", f"{x}, {y} = {y}, {x}", f"{x} = {y} + {z}.T", f"{x} = {y} * 3 - {z}", f"{x} += n",
                f"{x} = {y}.T", f"{x} = {y} - total({z}, 1)[:, None]", f"{x} = {y} if {condition()} else {z} + 1",
                f"{x} = {y} @ {z}", f"{x} = {y}[2] + {z}", "n = n + 1", "n, flag = n + flag, 1",
            ]  # fmt: skip
            lines.append(generator.choice(choices))
    return lines


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_python(on, seed, tmp_path):
    generator = random.Random(seed)
    body = [f"    {line}" for _ in range(3) for line in random_block(generator, 2, False)]
    path = tmp_path / "program.py"
    path.write_text("\n".join(["def program(a, b, c, d, n, flag, serial, total):", *body, "    return a, b, c, d"]))
    program = runpy.run_path(str(path))["program"]
    inlined = tile.function(program)

    @tile.kernel(target=on.target)
    def main(X, flag: T.int32):
        Out = tile.empty(X.shape, X.dtype)
        for _ in tile.parallel(1, threads=64):
            results = inlined(*(X[(row, 0, 0), (12, 12)] for row in range(4)), 0, flag, tile.serial, tile.sum)
            for row, result in enumerate(results):
                Out((row, 0, 0), (12, 12)).store(result)
        return Out

    class Value(torch.Tensor):
        __iadd__ = torch.Tensor.__add__

    x = torch.randint(-9, 9, (4, 12, 12))
    for flag in (0, 1, 2):
        expected = torch.stack(program(*x.as_subclass(Value), 0, flag, range, torch.sum))
        assert torch.equal(main(x.to(on.device), flag).cpu(), expected)


def carried_in_parallel(X):
    total = 0
    for i in tile.parallel(4):
        total = total + i  # comes from outside this tile.parallel


def carried_in_inner_parallel(X):
    for _ in tile.parallel(1):
        total = tile.zeros(4)
        for i in tile.parallel(4):
            total += X[(i,), (4,)]  # comes from outside this tile.parallel


def carry_changes_shape(X):
    for _ in tile.parallel(1):
        total = 0
        for i in tile.serial(4):  # as a scalar of int32, but its body makes it a \(4,\) float32 tile
            total = total + X[(i,), (4,)]


def integer_carry_becomes_float(X):
    for _ in tile.parallel(1):
        total = 0
        for i in tile.serial(4):  # makes it a scalar of float32
            total = total + X[i]


def read_after_the_nest(X):
    for _ in tile.parallel(1):
        for i in tile.serial(4):
            last = X[(i,), (4,)]
        X((0,), (4,)).store(last)  # first set inside a nest


def sides_disagree(X):
    for i in tile.parallel(2):
        x = tile.zeros(4)
        if i == 0:
            x = tile.zeros(2)
        X((0,), (4,)).store(x)  # on one side of a run-time `if`


def carried_in_a_list_item(X):
    for _ in tile.parallel(1):
        totals = [tile.zeros(4)]
        for i in tile.serial(4):  # `totals` is changed in place
            totals[0] = totals[0] + X[(i,), (4,)]


def attribute_set_on_one_side(X):
    for i in tile.parallel(2):
        state = types.SimpleNamespace(scale=1)
        if i == 0:  # `state` is changed in place
            state.scale = 2


def tile_as_a_key(X):
    for _ in tile.parallel(1):
        X((0,), (1,)).store({1: 7}.get(X[(0,), (1,)], 0))  # among these keys


ESCAPED = []


def escapes_in_a_list(X):
    for _ in tile.parallel(1):
        for i in tile.serial(4):
            ESCAPED.append(X[(i,), (4,)])  # changes once
        X((0,), (4,)).store(ESCAPED[-1])


def long_static_range(X):
    for _ in tile.parallel(1):
        for _ in range(10**8):  # unrolls over
            pass


def tile_summed_in_order(X):
    for _ in tile.parallel(1):
        tile.reduce(tile.zeros(4), policy="fold_left")  # cannot be summed in the order


def carry_read_by_an_inner_def(X):
    for _ in tile.parallel(1):
        total = tile.zeros(4)

        def doubled():
            return total * 2  # noqa: B023

        for _ in tile.serial(4):  # an inner `def` cannot read it
            total = doubled()


def assigned_to_a_tensor(X):
    for _ in tile.parallel(1):
        X[(0,), (4,)] = tile.zeros(4)  # Only `.store` writes


def atomic_on_an_element(X):
    for _ in tile.parallel(1):
        T.atomic_add(X[0], 1.0)  # must be a buffer


def break_in_an_unrolled_loop(X):
    for _ in tile.parallel(1):
        for i in range(4):
            if X[i] > 0:
                break  # Loop over tile.serial


def grid_from_a_tensor(X):
    for i in tile.parallel(X[0]):  # only inside tile.parallel
        X.at(i).store(1)


def tile_outside_a_nest(X):
    tile.zeros(4)  # Tiles exist only inside


@pytest.mark.parametrize(
    "function",
    [
        carried_in_parallel, carried_in_inner_parallel, carry_changes_shape, integer_carry_becomes_float,
        read_after_the_nest, sides_disagree, carried_in_a_list_item, escapes_in_a_list, carry_read_by_an_inner_def,
        attribute_set_on_one_side, assigned_to_a_tensor, atomic_on_an_element, tile_outside_a_nest,
        break_in_an_unrolled_loop, grid_from_a_tensor, long_static_range, tile_summed_in_order, tile_as_a_key,
    ],
)  # fmt: skip
def test_the_error_matches_the_comment_on_its_line(function):
    with pytest.raises(CompileError) as caught:
        tile.kernel(function).get_tir(torch.zeros(8))
    _, comment = caught.value.location.text.split("  # ")
    caught.match(comment)
