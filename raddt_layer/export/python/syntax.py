"""Parsing, and what a source is refused for before any of its meaning is read."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .frame import HELPERS

MAX_CHARACTERS = 2_000_000
MAX_NESTING = 100  # blocks and operations within each other. An `elif`, or the next term of a sum, is no deeper.

_FUNCTIONS = ("abs", "min", "max", "int", "float", *HELPERS.values())
_NUMPY = {"clip": "clip", "abs": "abs", "minimum": "min", "maximum": "max", "array": "array"}
_STATEMENTS = (ast.If, ast.Return, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Pass)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List, ast.Set, ast.Subscript)


class Refusal(ValueError):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)

    def __str__(self) -> str:
        return "line {} of source: {}".format(*self.args)


@contextmanager
def refusing(line: int) -> Iterator[None]:
    """Gives this line to an error that has none."""
    try:
        yield
    except Refusal:
        raise
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise Refusal(line, str(error)) from None


def parse(source: str) -> list[ast.stmt]:
    """A method's source, which is indented as a whole, will do."""
    if not isinstance(source, str):
        raise ValueError(f"source must be a function's text, as from inspect.getsource, got {type(source).__name__}")
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"source must have at most {MAX_CHARACTERS:,} characters, got {len(source):,}")
    if "\0" in source:
        raise Refusal(source.count("\n", 0, source.index("\0")) + 1, "it holds a null character")
    source = textwrap.dedent(source.removeprefix("\ufeff").replace("\r\n", "\n"))
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of a backslash in a docstring
            return ast.parse(re.sub(r"\A(\n*)[ \t]+", r"\1", source)).body  # a comment at the margin defeats dedent
    except SyntaxError as error:
        raise Refusal(error.lineno or 1, f"it is not valid Python: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError(f"source must be nested at most {MAX_NESTING} deep, got more than Python can parse") from None


def is_remark(statement: ast.AST) -> bool:
    """Whether it is a docstring, or another constant that stands alone."""
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def function_of(call: ast.Call) -> str:
    """The name of what is called. NumPy's functions get the names of Python's own, where it has them."""
    match call.func, call.keywords:
        case ast.Name(name), [] if name in _FUNCTIONS:
            return name
        case ast.Attribute(ast.Name("np" | "numpy"), name), [] if name in _NUMPY:
            return _NUMPY[name]
        case ast.Attribute(ast.Name("np" | "numpy"), "array"), [ast.keyword("dtype", dtype)]:
            if getattr(dtype, "id", None) == "float" or getattr(dtype, "attr", None) in ("float32", "float64"):
                return "array"
    accepted = f"abs, min, max, int, float and NumPy's {', '.join(_NUMPY)}"
    raise Refusal(call.lineno, f"a call is not linear: only {accepted} can be called, with arguments by position")


def count_allowed(statements: list[ast.stmt]) -> tuple[int, int]:
    """The number of nodes, and of `if`s. Raises for any that a tree cannot have, also where no path leads."""
    n_nodes = n_ifs = 0
    waiting: list[tuple[ast.stmt | ast.expr, int]] = [(statement, 1) for statement in reversed(statements)]
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_NESTING:
            raise Refusal(node.lineno, f"it is nested more than {MAX_NESTING} deep")
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt | ast.expr)]
        match node:
            case ast.Call():
                function_of(node)
            case ast.Name() | ast.Constant() | ast.Attribute(ast.Name("math" | "np" | "numpy")):
                pass
            case _ if not (isinstance(node, _STATEMENTS + _OPERATIONS) or is_remark(node)):
                found = type(node).__name__
                raise Refusal(node.lineno, f"a tree has only assignments, linear conditions and returns, got {found}")
        same_depth = [node.left] if isinstance(node, ast.BinOp) else node.orelse if isinstance(node, ast.If) else []
        waiting += [(child, depth + (child not in same_depth[:1])) for child in reversed(children)]
        n_nodes += 1
        n_ifs += isinstance(node, ast.If)
    return n_nodes, n_ifs
