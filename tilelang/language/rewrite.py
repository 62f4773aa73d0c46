"""Rewrites a function so that Python's own control flow and operators can emit IR.

Each construct becomes calls on an `Activation`, which decides while the function runs whether
the construct belongs to build time or to run time. Statements outside the allow-list are refused.
"""

from __future__ import annotations

import ast
import itertools
import pickle
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from tilelang.errors import LanguageError, Location
from tilelang.language import syntax
from tilelang.language.source import definition_of, remember_inner_functions

ACTIVATION = "_tl_activation"

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and_",
    ast.BitOr: "or_", ast.BitXor: "xor", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq",
    ast.NotEq: "ne", ast.Is: "is_", ast.IsNot: "is_not", ast.In: "in", ast.NotIn: "not in",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not_",
}  # fmt: skip
_UNTOUCHED = (
    ast.Pass,
    ast.Raise,
    ast.Import,
    ast.ImportFrom,
    ast.ClassDef,
    ast.Global,
    ast.Nonlocal,
)


def rewritten(function: FunctionType) -> FunctionType:
    """`function` with a leading `Activation` parameter; it shares the original's closure."""
    code = _compile(_Keyed(function))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, function.__globals__, function.__name__, None, closure)


class _Keyed:
    """A function that compares by its code, so that a factory's closures are rewritten once."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function.__code__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and other.function.__code__ is self.function.__code__


@lru_cache(maxsize=512)
def _compile(keyed: _Keyed) -> CodeType:
    original, definition = keyed.function.__code__, definition_of(keyed.function)
    tree = pickle.loads(pickle.dumps(definition))  # Several times faster than `deepcopy`.
    names = [arg.arg for arg in ast.walk(tree.args) if isinstance(arg, ast.arg)]
    tree.body = _Rewriter(original, tree).block(tree.body)
    tree.decorator_list, tree.returns, tree.name = [], None, "_tl_body"
    # The caller binds arguments and defaults, and passes every parameter by keyword.
    tree.args = ast.arguments(
        [ast.arg(ACTIVATION)], [], None, [ast.arg(name) for name in names], [None] * len(names), None, []
    )
    module = ast.parse(f"def enclosing({', '.join(original.co_freevars)}): pass")
    module.body[0].body = [tree]  # type: ignore[attr-defined]
    _fill_locations(module, dict.fromkeys(ast.expr._attributes, 1))
    code = compile(module, original.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        code = next(item for item in code.co_consts if isinstance(item, CodeType))
    remember_inner_functions(code, definition)
    return code.replace(co_name=original.co_name)


def _fill_locations(node: ast.AST, outer: dict[str, int]) -> None:
    """As `ast.fix_missing_locations`, which takes several times as long."""
    fields = vars(node)
    parts = tuple(fields.values())
    if "lineno" in fields:
        outer = {name: fields[name] for name in outer}
    elif node._attributes:
        fields.update(outer)
    for part in parts:
        for item in part if type(part) is list else (part,):
            if isinstance(item, ast.AST):
                _fill_locations(item, outer)


def _name(name: str, context: type[Any] = ast.Load) -> ast.Name:
    return ast.Name(name, context())


def _call(owner: str, method: str, *args: Any) -> ast.Call:
    nodes = [arg if isinstance(arg, ast.AST) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), nodes, [])  # type: ignore[arg-type]


def _hook(method: str, *args: Any) -> ast.Call:
    return _call(ACTIVATION, method, *args)


def _thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _set(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([_name(name, ast.Store)], value)


def _with(manager: ast.expr, name: str | None, body: list[ast.stmt]) -> ast.With:
    return ast.With([ast.withitem(manager, _name(name, ast.Store) if name else None)], body)


def _spread(values: ast.expr) -> ast.Starred:
    return ast.Starred(values, ast.Load())


def _logical(operator: ast.boolop, operands: list[ast.expr]) -> ast.expr:
    result = operands[-1]
    for operand in reversed(operands[:-1]):
        result = _hook("logical", isinstance(operator, ast.And), operand, _thunk(result))
    return result


def _to_outer(name: str, method: str, value: ast.expr) -> ast.expr:
    """The hook of whoever binds a `nonlocal` or `global` name."""
    call = _hook(method, name, value)
    call.func = ast.Attribute(_hook("outer", name, _name(name)), method, ast.Load())
    return call


class _OuterNames(ast.NodeTransformer):
    """In an inner `def`, which stays plain Python, makes the kernel's names mean what they do in the kernel."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _hook("read", node.id, node) if node.id in self.names and isinstance(node.ctx, ast.Load) else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not (isinstance(node.target, ast.Name) and node.target.id in self.names):
            return self.generic_visit(node)
        value = _hook("update", _OPERATORS[type(node.op)], _name(node.target.id), node.value)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        target = node.targets[0]
        if isinstance(target, ast.Name) and target.id in self.names:
            node.value = _hook("assign", target.id, node.value)
        return node


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, tree: ast.FunctionDef) -> None:
        self.file = code.co_filename
        self.tracked = {*code.co_varnames, *code.co_cellvars}
        self.enclosing = set(code.co_freevars)
        self.outer = syntax.outer_names(tree)
        """Those that it declares `nonlocal` or `global`."""
        self.parameters = {arg.arg for arg in ast.walk(tree.args) if isinstance(arg, ast.arg)}
        self.used_as_variables = syntax.used_as_variables(tree)
        self.takings: dict[ast.expr, ast.expr] = {}
        self.asserted: set[ast.AST] = set()
        """The parts of assertions' conditions. They keep their columns, which tell them from the message."""
        self.loops: list[str] = []
        self.temporaries: Iterator[str] = (f"_tl_{number}" for number in itertools.count())

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for stmt in body:
            if isinstance(stmt, _UNTOUCHED):
                result.append(stmt)
                continue
            self.asserted.update(part for condition in syntax.asserted(stmt) for part in ast.walk(condition))
            method = getattr(self, f"statement_{type(stmt).__name__}", None)
            if method is None:
                raise self.unsupported(stmt, f"`{type(stmt).__name__.lower()}` statements")
            result += [self.located(new, stmt) for new in method(stmt)]
        return result

    def located(self, new: Any, old: ast.stmt) -> Any:
        if new is old:
            return new
        new.lineno = new.end_lineno = old.lineno
        new.col_offset = new.end_col_offset = old.col_offset
        return new

    def unsupported(self, node: Any, what: str) -> Exception:
        hint = "Move it to a plain Python function, or rewrite it with `if`, `for` and assignments."
        return LanguageError(f"A kernel cannot contain {what}", Location(self.file, node.lineno), hint)

    # Statements

    def statement_FunctionDef(self, node: ast.FunctionDef) -> list[ast.stmt]:
        if not node.decorator_list:
            inner = _OuterNames(syntax.free_names(node) & self.tracked)
            node.body = [inner.visit(stmt) for stmt in node.body]
        return [node, ast.Expr(_hook("define", node.name, _name(node.name)))]

    def statement_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        return [ast.Expr(_hook("before_side_effect")), node]

    def statement_Expr(self, node: ast.Expr) -> list[ast.stmt]:
        return [ast.Expr(_hook("discard", self.visit(node.value)))]

    def statement_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        first, self.takings = node.targets[0], syntax.takings(node)
        hint = [ast.Expr(_hook("hint", syntax.names_in(first)))] if isinstance(node.value, ast.Call) else []
        if isinstance(first, ast.Tuple) and isinstance(node.value, ast.Tuple) and syntax.pair_up(first, node.value):
            hints = [_hook("hint", syntax.names_in(name)) for name in first.elts]
            value: ast.expr = ast.Tuple(self.in_order(node.value.elts, hints), ast.Load())
        else:
            value = self.visit(node.value)
        if isinstance(first, ast.Subscript) and len(node.targets) == 1 and syntax.has_call(first):
            operands = [_hook("mark", value), self.visit(first.value), self.key(first.slice)]
            return [*hint, ast.Expr(_hook("set_item", _spread(_hook("in_order", *operands))))]
        if len(node.targets) == 1 and isinstance(first, ast.Name | ast.Subscript):
            return [*hint, *self.assign(first, value)]
        held = next(self.temporaries)
        stores = [stmt for target in node.targets for stmt in self.assign(target, _name(held))]
        return [*hint, _set(held, _hook("hold", value)), *stores]

    def assign(self, target: ast.expr, value: ast.expr, method: str = "assign") -> list[ast.stmt]:
        if isinstance(target, ast.Name) and target.id in self.outer:
            return [_set(target.id, _to_outer(target.id, method, value))]
        if isinstance(target, ast.Name):
            return [_set(target.id, _hook(method, target.id, value))]
        if isinstance(target, ast.Starred):
            return self.assign(target.value, value, method)
        if isinstance(target, ast.Tuple | ast.List):
            names = [next(self.temporaries) for _ in target.elts]
            slots: list[ast.expr] = [
                ast.Starred(_name(name, ast.Store), ast.Store())
                if isinstance(item, ast.Starred)
                else _name(name, ast.Store)
                for name, item in zip(names, target.elts, strict=True)
            ]
            unpack = ast.Assign([ast.Tuple(slots, ast.Store())], _hook("unpack", value))
            return [
                unpack,
                *(
                    stmt
                    for name, item in zip(names, target.elts, strict=True)
                    for stmt in self.assign(item, _name(name), method)
                ),
            ]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_hook("set_item", value, self.visit(target.value), self.key(target.slice)))]
        assert isinstance(target, ast.Attribute)
        return [ast.Expr(_hook("set_attribute", value, self.visit(target.value), target.attr))]

    def key(self, node: ast.expr) -> ast.expr:
        return ast.Subscript(ast.Attribute(_name(ACTIVATION), "keys", ast.Load()), self.visit(node), ast.Load())

    def statement_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        operator, target = _OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Subscript):
            item = _hook("item", self.visit(target.value), self.key(target.slice))
            return [ast.Expr(_hook("update_item", operator, item, self.visit(node.value)))]
        old = _name(target.id) if isinstance(target, ast.Name) else ast.Attribute(target.value, target.attr, ast.Load())
        return self.assign(target, _hook("update", operator, *self.in_order([old, node.value])))

    def statement_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        target = node.target
        if node.value is not None:
            return self.statement_Assign(ast.Assign([target], node.value))
        if isinstance(target, ast.Name) and target.id in self.parameters:
            return [_set(target.id, _hook("annotate", target.id, self.visit(node.annotation), _name(target.id)))]
        return [ast.Pass()]

    def statement_If(self, node: ast.If) -> list[ast.stmt]:
        branch = next(self.temporaries)
        result: list[ast.stmt] = [_set(branch, _hook("branch", self.test(node.test)))]
        for side, body in ((True, node.body), (False, node.orelse)):
            if body:
                taken = _with(_call(branch, "side", side), None, self.block(body))
                result.append(ast.If(_call(branch, "may_be", side), [taken], []))
        return result

    def statement_For(self, node: ast.For) -> list[ast.stmt]:
        source = node.iter
        if syntax.calls(source, "range"):
            source.func = _hook("range", source.func)
        elif syntax.calls(source, "reversed") and source.args and syntax.calls(forward := source.args[0], "range"):
            forward.func = _hook("reversible_range", forward.func)
        item = next(self.temporaries)
        head = [self.located(stmt, node) for stmt in self.assign(node.target, _name(item), "bind")]
        return self.loop(node, _hook("loop", self.visit(source), syntax.names_in(node.target)), item, head)

    def statement_While(self, node: ast.While) -> list[ast.stmt]:
        return self.loop(node, _hook("while_loop", _thunk(self.test(node.test))), next(self.temporaries), [])

    def loop(self, node: ast.For | ast.While, manager: ast.expr, item: str, head: list[ast.stmt]) -> list[ast.stmt]:
        if node.orelse:
            raise self.unsupported(node, "a loop with an `else` clause")
        handle = next(self.temporaries)
        self.loops.append(handle)
        body = self.block(node.body)
        self.loops.pop()
        return [_with(manager, handle, [ast.For(_name(item, ast.Store), _name(handle), head + body, [])])]

    def statement_Break(self, node: ast.Break) -> list[ast.stmt]:
        return [ast.If(_call(self.loops[-1], "jump", "break"), [ast.Break()], [])]

    def statement_Continue(self, node: ast.Continue) -> list[ast.stmt]:
        return [ast.If(_call(self.loops[-1], "jump", "continue"), [ast.Continue()], [])]

    def statement_With(self, node: ast.With) -> list[ast.stmt]:
        body = self.block(node.body)
        for item in reversed(node.items):
            target, name = item.optional_vars, next(self.temporaries)
            head = [] if target is None else self.assign(target, _name(name), "bind")
            manager = _hook("enter", self.visit(item.context_expr), () if target is None else syntax.names_in(target))
            body = [_with(manager, name, head + body)]
        return body

    def statement_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        message = node.msg or ast.Constant(ast.unparse(node.test))
        return [ast.Expr(_hook("check", self.test(node.test), _thunk(self.visit(message))))]

    def statement_Return(self, node: ast.Return) -> list[ast.stmt]:
        return [ast.Return(_hook("leave", self.visit(node.value or ast.Constant(None))))]

    # Expressions

    def visit(self, node: ast.AST) -> Any:
        new = self.rewritten(node)
        return ast.copy_location(new, node) if node in self.asserted else new

    def rewritten(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.NamedExpr):
            raise self.unsupported(node, "`yield`, `await` or `:=`")
        if (target := self.takings.pop(node, None)) is not None:  # type: ignore[call-overload]
            return _hook("take", super().visit(node), getattr(target, "id", None) in self.used_as_variables)
        return super().visit(node)

    def in_order(self, operands: list[ast.expr], hints: Sequence[ast.expr] = ()) -> list[ast.expr]:
        """The operands, of which a later one may call a macro that stores to an earlier one."""
        may_store = syntax.has_call(*operands[1:]) and not any(
            isinstance(item, ast.Starred | ast.Slice) for item in operands
        )
        operands = [self.visit(item) for item in operands]
        if hints:
            operands = [ast.BoolOp(ast.Or(), [hint, item]) for hint, item in zip(hints, operands, strict=True)]
        if not may_store:
            return operands
        return [_spread(_hook("in_order", *(_hook("mark", item) for item in operands[:-1]), operands[-1]))]

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> ast.expr:
        node.elts = self.in_order(node.elts)
        return node

    visit_List = visit_Tuple

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.outer and isinstance(node.ctx, ast.Load):
            return _to_outer(node.id, "read", node)
        if node.id in self.enclosing and isinstance(node.ctx, ast.Load):
            return _hook("read_outer", node.id, node)
        is_read = isinstance(node.ctx, ast.Load) and node.id in self.tracked
        return _hook("read", node.id, node) if is_read else node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _hook("slot", node) if isinstance(node.ctx, ast.Load) else node

    visit_Attribute = visit_Subscript

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _hook("binary", _OPERATORS[type(node.op)], *self.in_order([node.left, node.right]))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)  # type: ignore[no-any-return]
        return _logical(node.op, [_hook("truth", self.test(value)) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        operand = self.test(node.operand) if isinstance(node.op, ast.Not) else self.visit(node.operand)
        return _hook("unary", _OPERATORS[type(node.op)], operand)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _logical(node.op, [self.visit(value) for value in node.values])

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operators = tuple(_OPERATORS[type(operator)] for operator in node.ops)
        rights = list(node.comparators)
        if operators[-1] in ("in", "not in") and isinstance(last := rights[-1], ast.Set):  # It could hold no size.
            rights[-1] = ast.copy_location(ast.Tuple(last.elts, ast.Load()), last)
        return _hook("compare", operators, self.visit(node.left), *(_thunk(self.visit(item)) for item in rights))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _hook("choose", self.test(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """`T.if_then_else` runs only the chosen side, even if that holds a macro or an atomic."""
        is_choice = syntax.last_name(node.func) == "if_then_else"
        if not is_choice or node.keywords or len(node.args) != 3 or any(type(arg) is ast.Starred for arg in node.args):
            return self.call_in_order(node)
        function, *sides = map(self.visit, (node.func, *node.args[1:]))
        return _hook("call_choice", function, self.test(node.args[0]), *map(_thunk, sides))

    def call_in_order(self, node: ast.Call) -> ast.Call:
        """The call stays in the user's frame, so its keywords wait in the activation until Python asks for them."""
        names, named = tuple(item.arg for item in node.keywords), [item.value for item in node.keywords]
        is_attribute = isinstance(node.func, ast.Attribute)  # What is called is no empty slot.
        function = _hook("callee", self.generic_visit(node.func) if is_attribute else self.visit(node.func))
        if None in names or not syntax.has_call(*named) or any(type(arg) is ast.Starred for arg in node.args):
            return ast.Call(function, self.in_order(node.args), [self.visit(item) for item in node.keywords])
        positional = _hook("positional", names, *self.in_order([*node.args, *named]))
        return ast.Call(function, [_spread(positional)], [ast.keyword(None, _hook("keywords"))])

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter, node.ifs = _hook("unrolled", self.visit(node.iter)), [self.visit(test) for test in node.ifs]
        return node

    def visit_inner_scope(self, node: ast.AST) -> ast.AST:
        own = {item.arg for item in ast.walk(node) if isinstance(item, ast.arg)}
        own |= {
            name
            for item in ast.walk(node)
            if isinstance(item, ast.comprehension)
            for name in syntax.names_in(item.target)
        }
        before = self.tracked, self.enclosing
        self.tracked, self.enclosing = self.tracked - own, self.enclosing - own
        node = self.generic_visit(node)
        self.tracked, self.enclosing = before
        return node

    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_inner_scope
