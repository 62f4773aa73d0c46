"""Kernels built around pipelined gemms, which reach TMA, wgmma, the producer warp, persistence and multicast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from . import steps
from .program import Array, Program, Window


def _operand(p: Program, dtype: str, axes: Sequence[tuple[str, int, int]], flip: bool) -> tuple[Window, Array]:
    """A tensor and the shared tile that walks over it. Each axis is (tile index, tile extent, tensor extent)."""
    axes = axes[::-1] if flip else axes
    tensor = p.tensor([size for *_, size in axes], dtype, -2, 2)
    window = Window(tensor, tuple((f"({index}) * {extent}", extent, 1) for index, extent, _ in axes), True)
    return window, p.allocate([extent for _, extent, _ in axes], dtype, "shared")


def loaded(p: Program, dtype: str, axes: Sequence[tuple[str, int, int]], flip: bool, whole: float = 0.88) -> Window:
    window, tile = _operand(p, dtype, axes, flip)
    dim = p.pick(0, 1)
    if whole < 1 and not p.is_portable and p.chance(0.12):  # Rows by a table, some of which are outside the tensor.
        (first, rows, _), (column, _, _) = window.axes
        table = p.tensor([rows * 8], p.index_type, -1, window.array.shape[0]).name
        p.emit(
            [
                f"for i, j in T.Parallel{tile.shape}:",
                f"    {tile.name}[i, j] = {window.array.name}[{table}[{first} + i], {column} + j]",
            ],
            [
                f"i, j = np.indices({tile.shape})",
                f"{tile.name}[...] = get({window.array.name}, get({table}, {first} + i).astype(int), {column} + j)",
            ],
        )
        return Window.whole(tile)
    if p.is_portable or tile.shape[dim] % 2 or p.chance(whole):
        steps.move(p, window, Window.whole(tile))
        return Window.whole(tile)
    # In two halves, which may come from the tensor's other half.
    half, swaps = tile.shape[dim] // 2, p.chance(0.4)
    for number in (0, 1):
        sides = []
        for side, offset in ((window, (number ^ swaps) * half), (Window.whole(tile), number * half)):
            part = [
                (f"{at} + {offset}", half, 1) if axis == dim else (at, size, 1)
                for axis, (at, size, _) in enumerate(side.axes)
            ]
            sides.append(Window(side.array, tuple(part)))
        steps.move(p, *sides)
    return Window.whole(tile)


def ragged(p: Program, tiles: int, extent: int) -> int:
    cut = p.pick(0, 0, 0, 0, 16, 16, 8, 3)
    return tiles * extent - cut % extent if p.is_portable else max(8, tiles * extent - cut)


def each(p: Program, target: Array, value: str) -> None:
    """`target[i, j] = value`, where the value has one text for the kernel and for NumPy."""
    p.emit(
        [f"for i, j in T.Parallel{target.shape}:", f"    {target.name}[i, j] = {value}"],
        [f"i, j = np.indices({target.shape})", f"put({target.name}, (i, j), {value}, {target.dtype!r})"],
    )


class _Builder:
    def __init__(self, p: Program, is_chain: bool) -> None:
        self.p, self.is_chain = p, is_chain
        self.m = p.pick(64, 64, 128) if p.threads == 128 else p.pick(p.threads // 2, p.threads // 2, 64)
        self.m = 64 if is_chain else self.m
        self.n = p.pick(32, 64, 64, 128, 48, 96)
        self.rows, self.columns = p.pick(1, 2, 2, 3, 4, 7), p.pick(1, 2, 2, 2, 3, 4)
        if p.is_portable:  # Ascend's simulator is slow.
            self.m, self.n, self.rows = p.pick(16, 16, 32, 12, 7, 64), p.pick(16, 32, 24, 80), p.pick(1, 2)
        self.is_regular = p.chance(0.4)
        """Whether the blocks of a row take the same steps, as multicast and persistence need."""
        self.columns = p.pick(2, 2, 4, 3) if self.is_regular else self.columns
        self.columns = min(self.columns, 2) if p.is_portable else self.columns
        self.M, self.N = ragged(p, self.rows, self.m), ragged(p, self.columns, self.n)
        self.dtype = p.pick("float16", "float16", "bfloat16", "bfloat16", "int8", "float8_e4m3fn")
        self.total = "int32" if self.dtype == "int8" else "float32"
        self.accumulates = p.chance(0.15)
        self.out = p.tensor([self.M, self.N], p.pick(self.total, self.total, "float16"), dynamic=0)

    def flips(self) -> tuple[bool, bool]:
        is_half = "16" in self.dtype or self.p.chance(0.1)
        return (self.p.chance(0.25), self.p.chance(0.5)) if is_half else (False, True)

    @contextlib.contextmanager
    def grid(self) -> Iterator[None]:
        p, rows = self.p, str(self.rows)
        p.blocks = self.rows * self.columns
        if p.chance(0.8 if self.is_regular else 0.4):  # With a run-time number of tiles, blocks become persistent.
            p.dynamic[self.out.name] = 0
            rows = f"T.ceildiv(n{self.out.name}, {self.m})"
        p.emit([], f"by, bx = divmod(b, {self.columns})")
        p.counters += ["bx", "by"]
        if not self.is_regular and p.chance(0.25):
            workers = p.pick(1, 2, 3)
            p.launch = f"with T.Kernel({workers}, threads={p.threads}) as worker:"
            head = f"for by, bx in T.Persistent([{rows}, {self.columns}], {workers}, worker, {p.pick(1, 2, 8)}):"
        else:
            p.launch = f"with T.Kernel({self.columns}, {rows}, threads={p.threads}) as (bx, by):"
            p.emit([f"T.use_swizzle({p.pick(2, 3)})"] * p.chance(0.2), [])
            head = "if True:"
        with p.block(head, "if True:"):
            p.emit(f"b = by * {self.columns} + bx", [])
            yield

    @contextlib.contextmanager
    def loop(self, most: int) -> Iterator[str]:
        p, name = self.p, self.p.name("k")
        trips = p.pick(most, most, most, p.scalar(0, most), f"T.min(by + 1, {most})", f"(bx + by) % {most + 1}", None)
        trips = p.pick(most, p.scalar(0, most), f"T.min(by + 1, {most})") if self.is_regular else trips
        trips = trips or f"{p.tensor([self.rows], p.index_type, 0, most).name}[by]"
        head = f"for {name} in T.Pipelined({trips}, num_stages={p.pick(0, 1, 2, 2, 2, 3, 3, 4)}):"
        with p.block(head, f"for {name} in range(int({trips})):", [name]):
            self.distraction(name)
            yield name
            self.distraction(name)

    def distraction(self, counter: str) -> None:
        """A jump, or a statement without a result, neither of which should cost the loop its fast paths."""
        p = self.p
        if p.is_portable or p.chance(0.85):
            return
        table = f"{p.tensor([8], 'int32', 0, 3).name}[{counter}] == 0"
        condition = p.pick(table, table, f"{counter} == {p.scalar(0, 3)}", f"{counter} > by")
        if p.chance(0.65):
            p.emit([f"if {condition}:", f"    {p.pick('break', 'continue')}"])
        else:
            p.emit(
                p.pick("T.sync_warp()", "T.sync_threads()", f"T.device_assert({p.scalar(0, 3)} >= 0)", "T.pdl_sync()"),
                [],
            )

    @contextlib.contextmanager
    def sometimes(self, counter: str, probability: float) -> Iterator[None]:
        p = self.p
        if not p.chance(probability):
            yield
            return
        condition = p.pick(
            f"({counter} + {'by' if self.is_regular else 'bx'}) % 2 == 0", f"{counter} != 1", f"{counter} <= by", None
        )
        with p.block(f"if {condition or f'{p.tensor([self.rows, 8], self.total, 0, 2).name}[by, {counter}] != 0'}:"):
            yield

    def products(self, sums: Sequence[Array]) -> None:
        """One to three gemms per iteration, which may share their left operand."""
        p, depth, most = self.p, self.p.pick(32, 64, 64, 64, 16), self.p.rng.randint(1, 6)
        size, (flip_a, _) = ragged(p, most, depth), self.flips()
        with self.loop(most) as k, self.sometimes(k, 0.2):
            a = None
            for c in [*sums, *sums[:1] * p.chance(0.2)]:
                if a is None or p.chance(0.4):
                    a = loaded(p, self.dtype, [("by", self.m, self.M), (k, depth, size)], flip_a)
                    if p.chance(0.1):
                        each(p, a.array, f"T.cast({a.array.name}[i, j], 'int32') % 3 - 1")
                    if p.chance(0.15):
                        held = Window.whole(p.allocate(a.array.shape, self.dtype, "fragment"))
                        steps.move(p, a, held)
                        a = held
                flip_b = self.flips()[1]
                b = loaded(p, self.dtype, [(k, depth, size), ("bx", self.n, self.N)], flip_b)
                if p.chance(0.3):
                    self.distraction(k)
                with self.sometimes(k, 0.1):
                    steps.multiply(p, a, b, c, (flip_a, flip_b), p.pick(*[False] * 6, f"{k} == 0"))
            if p.chance(0.2):
                each(p, sums[0], f"T.cast({sums[0].name}[i, j], 'int32') % 11")
            if p.chance(0.15):
                steps.chain(p, 1, True)

    def attention(self, c: Array) -> None:
        """The first gemm's result is masked and reduced, and feeds the second from registers or shared memory."""
        p, depth, width, most = self.p, self.p.pick(32, 64), self.p.pick(32, 64, 64), self.p.rng.randint(1, 5)
        if p.is_portable and p.chance(0.3):  # A row of two registers.
            width, most = 128, min(most, 3)
        size, flip = ragged(p, most, width), self.flips()[1]
        q = loaded(p, self.dtype, [("by", self.m, self.M), ("0", depth, depth)], False)
        top = p.allocate((self.m,), self.total, "fragment")
        p.emit(f"T.fill({top.name}, -9)", f"{top.name}[...] = -9")
        with self.loop(most) as k, self.sometimes(k, 0.15):
            keys = loaded(p, self.dtype, [(k, width, size), ("0", depth, depth)], False)
            scores = p.allocate((self.m, width), self.total, "fragment")
            mask, is_masked = f"by * {self.m} + i >= {k} * {width} + j", p.chance(0.4)
            if is_masked:
                each(p, scores, f"T.if_then_else({mask}, 0, -50)")
            steps.multiply(p, q, keys, scores, (False, True), not is_masked)
            if p.chance(0.3):
                each(p, scores, f"T.if_then_else({mask}, {scores.name}[i, j], -50)")
            p.emit(
                f"T.reduce_max({scores.name}, {top.name}, dim=1, clear=False)",
                f"{top.name} = np.maximum({top.name}, {scores.name}.max(1))",
            )
            if p.is_portable and p.chance(0.4):
                p.emit(
                    f"T.reduce_sum({scores.name}, {top.name}, dim=1, clear=False)",
                    f"{top.name} = {top.name} + {scores.name}.sum(1)",
                )
            weights = p.allocate(scores.shape, self.dtype, p.pick("fragment", "fragment", "shared"))
            each(p, weights, f"T.cast({scores.name}[i, j] - {top.name}[i], 'int32') % 3")
            if p.chance(0.6):
                each(p, c, f"{c.name}[i, j] * (T.cast({top.name}[i], 'int32') % 3 - 1)")
            values = loaded(p, self.dtype, [(k, width, size), ("bx", self.n, self.N)], flip)
            steps.multiply(p, Window.whole(weights), values, c, (False, flip))
        steps.store(p, top)

    def store_guarded(self, tile: Array) -> None:
        """As for sequences of varying length: rows start at a run-time place, and a condition ends them."""
        p, out = self.p, self.out
        shift = p.pick("0", p.scalar(-9, 9), f"{p.tensor([1], p.index_type, -9, 9).name}[0]")
        end = p.pick(
            p.scalar(self.M - self.m, self.M), f"{p.tensor([self.rows], p.index_type, 0, self.M + 9).name}[by]"
        )
        names = [f"row = by * {self.m} + i + {shift}", f"column = bx * {self.n} + j"]
        guard = p.pick(f"row < {end}", f"row < {end}", f"(row < {end}) & (column < {self.N - 5})", "column <= row")
        value, atomic = f"{tile.name}[i, j]", p.pick("", "", "add")
        store = f"T.atomic_add({out.name}[row, column], {value})" if atomic else f"{out.name}[row, column] = {value}"
        body = [*names, f"if {guard.replace('&', 'and')}:", f"    {store}"]
        twin = f"put({out.name}, (row, column), {value}, {out.dtype!r}, {atomic!r}, {guard})"
        p.emit(
            [f"for i, j in T.Parallel{tile.shape}:", *(f"    {line}" for line in body)],
            [f"i, j = np.indices({tile.shape})", *names, twin],
        )

    def own_tile(self) -> Window:
        return Window(self.out, ((f"by * {self.m}", self.m, 1), (f"bx * {self.n}", self.n, 1)), True)

    def epilogue(self, c: Array) -> None:
        p, result = self.p, Window.whole(c)
        target = self.own_tile()
        if p.is_portable and p.chance(0.3):
            top = p.allocate((self.m,), self.total, "fragment")
            p.emit(f"T.reduce_max({c.name}, {top.name}, dim=1)", f"{top.name} = {c.name}.max(1)")
            each(p, c, f"{c.name}[i, j] - ({top.name}[i] * 2 + by)")
        if not p.is_portable and self.total == "float32" and p.chance(0.25):
            residual, place = p.tensor([self.M, self.N], "float16", -2, 2).name, f"by * {self.m} + i, bx * {self.n} + j"
            p.emit(
                [f"for i, j in T.Parallel{c.shape}:", f"    {c.name}[i, j] += {residual}[{place}]"],
                [f"i, j = np.indices({c.shape})", f"{c.name}[...] += get({residual}, {place})"],
            )
        if self.out.dtype == "float16" or p.chance(0.3):
            each(p, c, f"T.cast({c.name}[i, j], 'int32') % 100 + (i - j) % 3")
        if p.chance(0.4):
            staged = Window.whole(p.allocate(c.shape, self.out.dtype, "shared"))
            steps.move(p, result, staged)
            result = staged
        if not self.accumulates and p.chance(0.25):
            self.store_guarded(result.array)
        elif p.chance(0.2):
            p.emit(f"T.atomic_add({target.text}, {result.text})", target.assigned(result.values, "add"))
        else:
            steps.move(p, result, target)
            if p.chance(0.15):  # The block reads back what it stored.
                again = p.allocate(c.shape, self.out.dtype, "fragment")
                steps.move(p, target, Window.whole(again))
                steps.store(p, again)
        if p.chance(0.3) and c.size <= 4096:
            p.tiles.append(result.array)
            steps.chain(p, p.pick(1, 2), True)

    def build(self) -> None:
        p = self.p
        with self.grid():
            count = p.pick(1, 1, 1, 2) if self.m * self.n <= 64 * p.threads else 1
            sums = [p.allocate((self.m, self.n), self.total, "fragment") for _ in range(count)]
            for c in sums:
                p.emit(f"T.clear({c.name})", f"{c.name}[...] = 0")
                if p.is_portable and p.chance(0.25):
                    each(p, c, p.pick("(i - j) % 3", "T.if_then_else(j <= i + by, 0, -2)", f"{sums[0].name}[i, j] + 1"))
            if self.accumulates:
                steps.move(p, self.own_tile(), Window.whole(sums[0]))
            with p.block(f"for {p.name('k')} in range(2):" if p.chance(0.1) else "if True:"):
                for _ in range(1 if self.is_chain else p.pick(1, 1, 1, 2, 2, 3)):
                    if p.shared_bytes < 80 << 10:
                        self.attention(sums[0]) if self.is_chain or p.chance(0.35) else self.products(sums)
            self.epilogue(sums[0])
            for c in sums[1:]:
                steps.store(p, c)


def pipeline_program(p: Program, is_chain: bool = False) -> None:
    """A chain is one loop of attention with 64 rows, at whose first gemm two warp groups may take turns."""
    _Builder(p, is_chain).build()
