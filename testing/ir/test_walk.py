import tilelang.language as T
from tilelang.ir import nodes as ir
from tilelang.ir import walk
from tilelang.ir.kernel import kernels_of, map_kernels


def _program():
    @T.prim_func
    def main(X: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            for k in T.serial(64):
                X[k] = 0

    return main


def test_each_load_comes_with_the_conditions_that_guard_it():
    table, i = ir.new_buffer("table", [8], "int32", ir.GLOBAL), ir.variable("i")
    first, second, third, fourth = (ir.load(table, [place]) for place in range(4))
    either = ir.Or(first < i, second < i)
    found = list(walk.elements(ir.choose(either, third, i), ir.address(fourth, "w")))
    assert ir.same([item.load for item in found], [first, second, third, fourth])
    assert ir.same([item.tests for item in found], [(), (ir.Not(first < i),), (either,), ()])
    assert [item.pointer.get("mode") for item in found] == [None, None, None, "w"]


def test_expressions_are_distinct_by_their_variables_and_not_their_names():
    i, twin = ir.variable("i"), ir.variable("i")
    assert ir.same(ir.distinct([i + 1, twin + 1, i + 1, i + 2]), [i + 1, twin + 1, i + 2])


def test_only_a_pass_that_changes_nothing_keeps_the_function():
    main = _program()
    assert map_kernels(main, lambda kernel: None).same_as(main)
    grown = map_kernels(main, lambda kernel: kernel.allocate("extra", [1], "int32", ir.LOCAL))
    ranged = map_kernels(main, lambda kernel: kernel.ranges.update({kernel.thread_var: (0, 1)}))
    kernels = [next(kernels_of(func)) for func in (main, grown, ranged)]
    assert [(len(kernel.buffers), len(kernel.ranges)) for kernel in kernels] == [(0, 0), (1, 0), (0, 1)]


def test_facts_are_those_of_the_kernel_when_they_were_asked_for():
    kernel = next(kernels_of(_program()))
    facts, (loop,) = kernel.facts(), walk.find(kernel.body, ir.For)
    kernel.body = walk.rebuild(loop, [ir.as_expr(8)])
    assert facts.bounds(loop.loop_var) == (0, 63)
    assert kernel.facts().bounds(loop.loop_var) == (0, 7)


def test_a_node_that_is_read_twice_is_one_object():
    i = ir.variable("i")
    assert walk.operands(i + 1)[0] is walk.operands(i * 2)[0] is i


def test_what_a_caller_does_to_attributes_stays_its_own():
    call, loop = ir.call("move", count=4), ir.loop(ir.variable("i"), 4, ir.invoke("sync_warp"), num_stages=2)
    ir.call_attrs(call).clear()
    ir.attrs_of(loop).clear()
    assert (ir.call_attrs(call), ir.attrs_of(loop)) == ({"count": 4}, {"num_stages": 2})


def test_named_values_have_the_wanted_earlier_names_written_out():
    i, a, b, c = map(ir.variable, "iabc")
    loaded = ir.load(ir.new_buffer("table", [8], "int32", ir.GLOBAL), [a])
    body = ir.seq(ir.Bind(a, i + 1), ir.Bind(b, loaded), ir.Bind(c, a * b))
    values = walk.named_values(body, lambda _, value: walk.is_pure(value))
    assert values.keys() == {a, c} and ir.same(values[c], (i + 1) * b)
