"""Python's own data and plain functions give Python's result under run-time control, or are refused at their line."""

import argparse
import array
import collections
import functools
import io
import itertools
import os
import random
import types

import numpy as np
import pytest
import torch

import tilelang
import tilelang.language as T
from tilelang.errors import LanguageError, SimulationError
from tilelang.ir import nodes as ir
from tilelang.ir import walk

INPUT = [3, -7, 0, 12]
CALLS = 0


def kernel_of(body, results=1):
    @T.prim_func
    def main(X: T.Tensor(len(INPUT), T.int32), Y: T.Tensor(results, T.int32)):
        with T.Kernel(1, threads=1):
            T.macro(body)(X, Y)

    return main


def check(on, body, results):
    """The kernel against the same function run by Python on lists."""
    expected = [0] * results
    body(list(INPUT), expected)
    assert on.compile(kernel_of(body, results), -1)(on.tensor(INPUT, torch.int32)).tolist() == expected


def bump(counter):
    counter[0] += 1


def counted():
    global CALLS
    CALLS += 1


def test_short_loops_unroll_for_python_state(on):
    def body(X, Y):
        own, nested, items, state, ticks = [0], [[0]], [], types.SimpleNamespace(count=0), itertools.count()
        queue, total, previous, calls = collections.deque([5, 6, 7, 8]), 0, 0, 0

        def call():
            nonlocal calls
            calls += 1

        for _ in range(3):
            bump(own)
        for _ in range(2):
            for _ in range(3):
                nested[0][0] += 1
        for i in range(3, -1, -1):
            items.append(X[i] * i)
        for _ in range(5):
            state.count += 2
        for _ in range(4):
            call()
        for i in range(4):
            Y[i] = next(ticks)
        for i in range(4):
            Y[4 + i] = queue.pop()
        for i in range(4):
            for _ in range(2):
                total = total + X[i] + previous
            previous = X[i]
            Y[8 + i] = total
        Y[12], Y[13], Y[14], Y[15], Y[16], Y[17] = own[0], nested[0][0], sum(items), state.count, calls, total

    check(on, body, 18)


class Ticket:
    issued = 0

    @classmethod
    def take(cls):
        cls.issued += 1
        return cls.issued


def test_short_loops_unroll_for_state_that_is_out_of_sight(on):
    def body(X, Y):
        previous, record, weight, Ticket.issued = [None], types.SimpleNamespace(), 1, 0
        numbers, squares, dice = iter([5, 6, 7]), (n * n for n in itertools.count()), random.Random(1)

        def current_weight():
            return weight

        def advance(iterator):
            return next(iterator)

        for i in range(3):
            Y[i] = 0 if previous[0] is None else previous[0]
            previous[0] = X[i]
        for i in range(3):
            Y[3 + i] = getattr(record, "last", 0)
            record.last = X[i]
        for i in range(2):
            Y[6 + i] = current_weight()
            weight = 5
        for first, source in ((8, numbers), (11, squares)):
            for i in range(3):
                Y[first + i] = advance(source)
        for i in range(2):
            Y[14 + i] = dice.randrange(100)
        for i in range(2):
            Y[16 + i] = Ticket.take()
        for i in range(2):
            Y[18 + i] = {"key1": 7}.get(f"key{i}", 9)
        for i in range(2):
            Y[20 + i] = 3**i

    check(on, body, 22)


SETTINGS = types.ModuleType("settings")


def repeats():
    for number in (1, 1, 2, 3):  # noqa: UP028
        yield number


def test_a_short_loop_unrolls_for_a_change_to_the_environment(on, monkeypatch):
    def body(X, Y):
        os.environ["A_COUNT"] = "0"
        for i in range(3):
            os.environ["A_COUNT"] += "1"
            Y[i] = int(os.environ["A_COUNT"])

    monkeypatch.setenv("A_COUNT", "0")
    check(on, body, 3)


def test_short_loops_unroll_for_iterators_and_generators_that_hide_their_state(on):
    def body(X, Y):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        ring, slow, SETTINGS.count = itertools.cycle([1, 2, 3]), repeats(), 0
        for _ in (0, 1, 2, 3):
            next(ring)
        next(slow)
        sources = [
            ring, slow, itertools.count(0.5, 2), itertools.islice(itertools.count(), 9), itertools.chain([4], [5, 6]),
            itertools.accumulate([1, 2, 3]), map(sum, itertools.product([1, 2], [3, 5])), itertools.tee([7, 8, 9])[0],
        ]  # fmt: skip
        for place, source in enumerate(sources):
            for i in range(3):
                Y[3 * place + i] = int(next(source))
        step, dice = iter([3, 2, 1]).__next__, np.random.default_rng(1)
        for i in range(3):
            Y[24 + i] = step()
        for i in range(3):
            Y[27 + i] = random.randrange(1000)
        for i in range(3):
            Y[30 + i] = int(random.random() * 1000)
        for i in range(3):
            Y[33 + i] = int(np.random.randint(1000))
        for i in range(3):
            Y[36 + i] = int(dice.integers(1000))
        for i in range(3):
            Y[39 + i] = torch.randint(1000, ()).item()
        for i in range(3):
            SETTINGS.count += 1
            Y[42 + i] = SETTINGS.count

    check(on, body, 45)


def test_short_loops_unroll_for_state_in_functions_and_library_objects(on):
    def body(X, Y):
        def noted(calls=[]):  # noqa: B006
            calls.append(1)
            return len(calls)

        def numbered():
            numbered.count += 1
            return numbered.count

        numbered.count, layer, options = 0, torch.nn.Module(), argparse.Namespace()
        layer.count = options.count = 0
        cells, items, text = array.array("i", [0]), collections.UserList(), io.StringIO("123")
        order = collections.OrderedDict(a=1, b=2, c=3)
        Y[0] = Y[1] = Y[2] = 0
        for _ in range(3):
            Y[0] += noted()
        for _ in range(3):
            Y[1] += numbered()
        for _ in range(3):
            Y[2] += int(text.read(1))
        for _ in range(3):
            layer.count += 1
        for _ in range(3):
            options.count += 1
        for _ in range(3):
            cells[0] += 1
        for _ in range(3):
            items.append(1)
        for _ in range(2):
            order.move_to_end(next(iter(order)))
        Y[3], Y[4], Y[5], Y[6], Y[7] = layer.count, options.count, cells[0], len(items), next(iter(order.values()))

    check(on, body, 8)


def test_other_spellings_of_an_index_from_the_end_and_of_a_test(on):
    def body(X, Y):
        for i in range(2):
            Y[i] = X[~i]
        Y[2], Y[3], Y[4] = X[-1 if X[0] > 0 else -2], X[-X[0] // 4], X[max(-X[0], -1)]
        Y[5], Y[6] = (X[0] > 0) is True, (X[1] > 0) is not False

    check(on, body, 7)


def test_short_loops_unroll_for_keys_and_indices(on):
    def body(X, Y):
        table = collections.defaultdict(int, {0: 10, 1: 20})
        for i in range(4):
            Y[i] = {0: 10, 2: 20}.get(i, 1) + [4, 3, 2, 1][3 - i]
        for i in range(4):
            Y[4 + i] = table[i // 2]
        Y[8] = 0
        for i in range(4):
            if (5, 6, 0, 7)[i] == 0:
                break
            Y[8] += X[i]

    check(on, body, 9)


def test_an_unrolled_index_is_still_a_halo(on):
    def body(X, Y):
        for p in range(4):
            Y[p] = X[p - 2] * [1, 2, 3, 4][p]

    assert on.compile(kernel_of(body, 4), -1)(on.tensor(INPUT, torch.int32)).tolist() == [0, 0, 9, -28]


def test_launches_unroll_to_swap_their_tensors(on):
    @T.prim_func
    def main(A: T.Tensor(4, T.int32), B: T.Tensor(4, T.int32)):
        source, target = A, B
        for step in range(3):
            with T.Kernel(4 - step, threads=1) as b:
                target[b] = source[b] + step + 1
            source, target = target, source

    a, b = on.zeros(4, dtype=torch.int32), on.zeros(4, dtype=torch.int32)
    on.compile(main)(a, b)
    assert (a.tolist(), b.tolist()) == ([3, 3, 3, 0], [6, 6, 1, 1])


def test_loops_stay_rolled_when_nothing_is_carried():
    cache = {}

    def remembered(key):
        return cache.setdefault(key, len(key))

    def body(X, Y):
        scratch, stack = [None], []
        for i in range(4):
            own = [0]
            own[0] += remembered("abc")
            stack.append(1)
            Y[i] = own[0] + stack.pop() + weight(i)
        for i in range(4):
            scratch[0] = X[i]
            Y[i] = scratch[0]

    loops = [stmt for stmt in walk.substatements(kernel_of(body).body) if type(stmt) is ir.For]
    assert sum(loop.kind == ir.ForKind.SERIAL for loop in loops) == 2


class Tally:
    def __init__(self):
        self.count = T.alloc_var(T.int32)

    def rebind(self):
        self.count = self.count + 1

    def peek_next(self):
        copy = self.count
        copy += 1
        return copy


def in_a_long_loop(X, Y):
    counts = [0]
    for _ in range(1000):
        counts[0] += 1  #!
        bump([0])


def in_a_pipeline(X, Y):
    for _ in T.Pipelined(4, num_stages=2):
        counted()  #!


def in_a_branch(X, Y):
    items = []
    if X[0] > 0:
        items += [1]  #!


def in_an_array(X, Y):
    seen = np.zeros(2)
    for _ in T.Parallel(4):
        seen[0] += 1  #!


def in_a_choice(X, Y):
    queue = [1, 2]
    Y[0] = queue.pop() if X[0] else 0  #!


def after_a_break(X, Y):
    total = 0
    for i in range(4):
        if X[i] == 0:
            break
        total = total + X[i]  #!


def as_a_running_maximum(X, Y):
    best = 0
    for i in range(X[0]):
        if X[i] > best:
            best = X[i]  #!


def by_rebinding_a_variable(X, Y):
    tally = Tally()
    for _ in range(X[0]):
        tally.rebind()  #!


def through_a_copy_of_a_variable(X, Y):
    tally = Tally()
    tally.peek_next()
    Y[0] = tally.count  #!


def as_a_key(X, Y):
    Y[0] = {0: 1}.get(X[0], 2)  #!


def as_a_test_after_a_store(X, Y):
    def helper():
        Y[0] = 1
        return 2 if Y[0] == 1 else 3  #!

    Y[0] = helper()


def as_a_test_with_a_side_effect(X, Y):
    def helper(value):
        counted()
        return 2 if value else 3

    Y[0] = helper(X[0])  #!


def in_a_plain_loop(X, Y):
    def count():
        total = 0
        for _ in T.serial(4):  #!
            total += 1
        return total

    Y[0] = count()


def through_an_inner_macro(X, Y):
    weight = 1

    @T.macro
    def put():
        Y[0] = weight

    for _ in range(X[0]):
        put()
        weight = 5  #!


def for_the_other_side(X, Y):
    previous = 0
    for i in range(4):
        if i % 2:
            Y[0] = previous
        else:
            previous = X[i]  #!


def as_a_new_key(X, Y):
    found = {}
    if X[0]:
        found["any"] = True  #!


def from_a_cycle(X, Y):
    stages = itertools.cycle([0, 1])
    for i in range(X[0]):
        Y[i] = next(stages)  #!


def from_the_global_generator(X, Y):
    for i in T.Parallel(4):
        Y[i] = random.randrange(9)  #!


def for_both_sides(X, Y):
    anchor = X[0]
    for i in range(X[0]):
        if i > 1:
            Y[0] = anchor
        else:
            anchor = X[1]  #!
            Y[0] = anchor


def for_the_else_side(X, Y):
    anchor = X[0]
    for i in range(X[0]):
        if i < 1:
            anchor = X[1]
        else:
            Y[0] = anchor  #!


REFUSED = [
    for_both_sides, for_the_else_side,
    from_a_cycle, from_the_global_generator,
    through_an_inner_macro, for_the_other_side, as_a_new_key,
    in_a_plain_loop,
    in_a_long_loop, in_a_pipeline, in_a_branch, in_an_array, in_a_choice, after_a_break, as_a_running_maximum,
    by_rebinding_a_variable, through_a_copy_of_a_variable, as_a_key, as_a_test_after_a_store,
    as_a_test_with_a_side_effect,
]  # fmt: skip


@pytest.mark.parametrize("body", REFUSED)
def test_what_python_would_do_otherwise_is_refused_at_its_line(body):
    with pytest.raises(LanguageError) as caught:
        kernel_of(body)
    assert caught.value.location.text.endswith("#!")


def test_one_side_may_rebind_a_name_if_the_side_that_reads_it_never_follows(on):
    def body(X, Y):
        first, second, third = X[0], X[0], X[0]
        for i in range(X[0]):
            if 2 * i + 1 <= 3:
                Y[i] = first
            else:
                first = X[1]
                Y[i] = first
            if i > 1:
                second = X[1]
                Y[3 + i] = second
            else:
                Y[3 + i] = second
            if i == 0:
                Y[6 + i] = third
            else:
                third = X[1]
                Y[6 + i] = third

    check(on, body, 9)


def weight(index):
    return 2 if index == 0 else 1


def classify(a, b):
    if a < 0:
        return -1, b
    if a in (0, 3) and not b:
        return 0, max(a, b, 1)
    return 1, weight(a)


def test_a_plain_function_branches_on_run_time_values(on):
    def put_if_positive(Y, place, value):
        if value > 0:
            Y[place] = value

    def body(X, Y):
        for i in range(X[3] // 3):
            Y[i], Y[4 + i] = classify(X[i], X[2])
            Y[8 + i] = 0
            put_if_positive(Y, 8 + i, X[i])
        Y[12], Y[13], Y[14] = max(X[0], X[1], 5), min(X[k] for k in (0, 1, 3)), abs(X[1])
        Y[15], Y[16] = any(X[k] > 11 for k in (0, 3)), all(X[k] for k in (0, 1, 2))

    check(on, body, 17)


def test_an_assert_in_a_plain_function_is_checked_at_run_time():
    def half(number):
        if number % 2:
            raise AssertionError("odd")
        return number // 2

    def body(X, Y):
        Y[0] = half(X[0])

    kernel = tilelang.compile(kernel_of(body), -1, target="sim")
    assert kernel(torch.tensor([8, 0, 0, 0], dtype=torch.int32)).tolist() == [4]
    with pytest.raises(SimulationError, match="odd"):
        kernel(torch.tensor(INPUT, dtype=torch.int32))


def test_a_plain_function_compares_sizes_only_if_all_calls_agree():
    m, n = T.dynamic("m"), T.dynamic("n")
    assert (m, n + 1) == (m, 1 + n) and m != m + 1
    for test in (lambda: bool(m == n), lambda: bool(m != 1), lambda: (m, 4) == (n, 4), lambda: m in (1, 2)):
        with pytest.raises(LanguageError, match="only at each call") as caught:
            test()
        assert "lambda" in caught.value.location.text
    with pytest.raises(LanguageError, match="only at each call") as caught:

        @T.prim_func
        def main(X: T.Tensor(m, T.int32)):
            weight(m)

    assert "index == 0" in caught.value.location.text


BLOCKS = {64: 1, 128: 2}
TUNED = types.SimpleNamespace(shapes={"sm_90": {(64, 16): 1}}, counts=collections.Counter([64]))


def with_fallback(n):
    try:
        return BLOCKS[n]
    except KeyError:
        return 0


@pytest.mark.parametrize(
    "lookup",
    [
        lambda n: BLOCKS.get(n, 0),
        lambda n: BLOCKS.get(n + 1, 1 if BLOCKS else 2),
        lambda n: {64: 1}.get(n),
        lambda n: n in {64, 128},
        lambda n: n in {T.dynamic("m")},
        lambda n: n not in BLOCKS.keys(),  # noqa: SIM118
        lambda n: TUNED.shapes["sm_90"].get((n, 16)),
        lambda n: TUNED.counts[n],
        lambda n: dict(BLOCKS).pop(n, 0),
        lambda n, get=BLOCKS.get: get(n),
        lambda n: list(map(BLOCKS.get, [n])),
        lambda n: collections.UserDict(BLOCKS).get(n),
        lambda n: frozenset(BLOCKS).isdisjoint([n]),
        lambda n: {n} & {64, 128},
        lambda n: {n, 16} <= BLOCKS.keys(),
        with_fallback,
    ],
)
def test_a_size_is_not_sought_among_numbers(lookup):
    with pytest.raises(LanguageError, match="only at each call"):
        lookup(T.dynamic("n"))


def test_a_size_is_a_key_among_symbols():
    m, n = T.dynamic("m, n")
    examples, built, options = {m: 1, n: 2}, {64: "static"}, {"stages": 2}
    assert examples[n] == 2 and examples.get(m) == 1 and n + 1 not in examples and options.get(n) is None
    assert len({m, n} - examples.keys() | {n}) == 1
    if n not in built:
        built[n] = "dynamic"
    cached = functools.cache(lambda *args: object())
    assert len(built) == 2 and cached(n, BLOCKS.get(64)) is cached(n, 1) is not cached(m, 1)


def test_sizes_as_keys_in_an_eager_function(on):
    @tilelang.jit(target=on.target)
    def main(X, Y, is_dynamic):
        n, m = T.dynamic("n"), T.const("m")
        block = BLOCKS.get(m, 0) + weight(m) - weight(128)
        X: T.Tensor(m, T.int32)
        Y: T.Tensor(n, T.int32)
        places = {n: 3}
        found = BLOCKS.get(n, 0) if is_dynamic else places[n] + places.get(n) + (n in {4, 5}) * (4 in places)
        with T.Kernel(1, threads=1):
            Y[0], Y[1] = block, found

    x, y = on.zeros(128, dtype=torch.int32), on.zeros(4, dtype=torch.int32)
    main(x, y, False)
    assert y[:2].tolist() == [2, 7]
    with pytest.raises(LanguageError, match="only at each call") as caught:
        main(x, y, True)
    assert "BLOCKS.get(n, 0)" in caught.value.location.text


def added(m, n):
    seen = set()
    seen.add(m), seen.add(n)
    return len(seen)


@pytest.mark.parametrize(
    "count",
    [
        lambda m, n: len({m, n}),
        lambda m, n: len({size for size in (m, n)}),
        lambda m, n: len(set([m, 4])),
        lambda m, n: len(dict.fromkeys((m, n))),
        lambda m, n: collections.Counter([m, n]).total(),
        lambda m, n: (lambda table: table.get(n, 0))({m: 1}),
        added,
    ],
)
def test_two_sizes_of_a_function_may_be_equal(count):
    m, n = T.dynamic("m, n")
    with pytest.raises(LanguageError, match="only at each call") as caught:

        @T.prim_func
        def main(A: T.Tensor(m, T.int32), B: T.Tensor(n, T.int32)):
            count(m, n)

    assert caught.value.location.file == __file__


def test_a_set_of_sizes_is_searched_at_each_call(on):
    m, n = T.dynamic("m, n")
    with pytest.raises(LanguageError, match="only at each call"):

        @T.prim_func
        def counted(A: T.Tensor(m, T.int32), B: T.Tensor(n, T.int32)):
            assert len(set(A.shape + B.shape)) == 2

    @T.prim_func
    def main(A: T.Tensor(m, T.int32), B: T.Tensor(n, T.int32)):
        is_among = m in {n, 7}
        with T.Kernel(1, threads=1):
            A[0] = is_among

    kernel, a = on.compile(main), on.zeros(2, dtype=torch.int32)
    for length in (2, 3):
        kernel(a, on.zeros(length, dtype=torch.int32))
        assert a[0] == (length == 2)


def test_shapes_are_compared_at_each_call(on):
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor(m, T.int32), B: T.Tensor(n, T.int32)):
        if A.shape == B.shape:
            with T.Kernel(1, threads=1):
                A[0] = 1

    kernel, a = on.compile(main), on.zeros(2, dtype=torch.int32)
    kernel(a, on.zeros(3, dtype=torch.int32))
    assert a.tolist() == [0, 0]
    kernel(a, on.zeros(2, dtype=torch.int32))
    assert a.tolist() == [1, 0]


def test_a_buffers_name_may_be_reused_for_an_element(on):
    def body(X, Y):
        for i in range(4):
            X = X[i]
            Y[i] = X

    assert on.compile(kernel_of(body, 4), -1)(on.tensor(INPUT, torch.int32)).tolist() == INPUT
