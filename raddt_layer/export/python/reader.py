"""`from_python`: every path through a function becomes a leaf."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ... import checks, topology
from ...frozen.columns import warn_user
from ...frozen.fields import decode_parts
from ...frozen.regions import open_box
from ...frozen.tree import FrozenTree
from . import frame
from .expressions import TERMS_PER_STEP, Linear, Mapped, Path, Test, Undecided
from .frame import TABLE, Argument
from .leaves import Returned, leaf_parts, matrix_of
from .syntax import Refusal, count_allowed, is_remark, parse, refusing

_MAX_FURTHER_SPLITS = 1000  # beyond one for each `if`
_MAX_FEATURES = 100_000
# Paths that share a statement each read it. So many steps are allowed for each node of the source, and in addition.
_STEPS_PER_NODE = 10
_FURTHER_STEPS = 300_000
_MODULES = ("math", "numpy", "typing", "__future__")


def from_python(
    source: str,
    *,
    action_names: Sequence[str] | Sequence[Sequence[str]] | Mapping[str, Sequence[str]] | None = None,
    n_features: int | None = None,
) -> FrozenTree:
    """The tree that a function describes, whether `to_python` wrote it or a person. The text is parsed, and never run.

    | part | what it may be |
    |---|---|
    | an argument | a feature. `gear: ["low", "high"]`, a `Literal` or a `range` makes it one-hot, and `bool` a flag |
    | a sole argument | also a vector of all features, read as `obs[2]` or `x, v, angle, spin = obs` |
    | a statement | `if`, `elif`, `else`, `return` or an assignment. Named constants may also stand outside |
    | a condition | `<`, `<=`, `>`, `>=`, `==`, `!=`, `in {…}`, also chained, with `and`, `or` and `not` |
    | a formula | linear in the features, with `abs`, `min`, `max`, `np.clip` and `a if condition else b` |
    | a result | a formula, the name of an action, or a tuple, list or `np.array` of those |

    A row that lies exactly on a threshold takes the side that Python takes, unless collecting the terms rounds. The
    tree has no `leaf_share`, since the text may have been edited.

    Args:
        source: the text of one function. It may have 2,000,000 characters, be nested 100 deep, and have 200 conditions
            on a path. `and`, `or` and `abs` repeat what follows them, which may add up to 1,000 splits.
        action_names: the names that the function returns, in the order of the environment's numbers; for a tuple, a
            list of them for each entry, or a dict that names the entries too. A `Literal` as the return type does the
            same. With neither, names are numbered as they first appear, and a warning says so.
        n_features: the length of the vector. By default it is the number of names that it is unpacked into, or else
            ends at the highest index.

    Raises:
        ValueError: with the line and the reason, for anything else.

    >>> tree = from_python('''
    ... def heater(temperature, window):
    ...     if temperature >= 21 or window > 0.5:
    ...         return 0
    ...     return min(0.25 * (21 - temperature), 1)
    ... ''')
    >>> tree.predict([[21, 0], [19, 0], [5, 0]])[:, 0]
    array([0. , 0.5, 1. ])
    """
    function, constants, given = _parts_of(parse(source))
    with refusing(function.lineno):
        vector = _spread_vector(function, n_features)
        blank, arguments, variables = _inputs(function, given)
        if n_features not in (None, blank.n_features):
            raise ValueError(f"n_features must be None or the {blank.n_features} of the arguments, got {n_features!r}")
        if action_names is None and "class_names" not in given:
            action_names = _options(function.returns)
        body, helper = _without_frame(function, arguments, given)

    _warn_of_lost_assignments(function, body)
    reader = _Reader(constants + body, arguments, helper, function.end_lineno or function.lineno)
    for statement in constants:
        reader.follow(statement, [])
    for name in (name for statement in body for name in ast.walk(statement)):
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
            reader.variables.pop(name.id, None)  # Python hides a constant from a function that assigns to its name
            if name.id == "mask" and given.get("masked"):
                raise Refusal(name.lineno, "mask must stay as the caller gave it: choose another name")
    reader.variables |= {vector: list(variables.values())} if vector else variables
    clip = reader.take_clips(body, [] if vector else arguments, blank.n_features)

    nodes = [reader.grow(body[::-1])]
    for node in nodes:  # level by level, so the sides of the i-th fork come to stand at 2i + 1 and 2i + 2
        nodes += node.sides if isinstance(node, _Fork) else []
    tests = [node.test for node in nodes if isinstance(node, _Fork)]
    number = np.argsort([isinstance(node, Returned) for node in nodes], kind="stable").argsort()
    parts = leaf_parts([node for node in nodes if isinstance(node, Returned)], blank.n_features, given, action_names)
    with refusing(function.lineno):
        return blank.replace(
            **parts,
            left=number[1::2],
            right=number[2::2],
            split_weight=matrix_of([dict(test.terms) for test in tests], blank.n_features),
            split_threshold=[test.threshold for test in tests],
            input_clip=clip if np.isfinite(clip).any() else None,
        )


def _parts_of(module: list[ast.stmt]) -> tuple[ast.FunctionDef, list[ast.stmt], dict[str, Any]]:
    """The function, the assignments around it, and the fields in its table."""
    function = next((statement for statement in module if isinstance(statement, ast.FunctionDef)), None)
    if function is None:
        raise ValueError("source must be text that defines a function, such as `def policy(angle): ...`, got none")
    constants: list[ast.stmt] = []
    given: dict[str, Any] = {}
    for statement in module:
        match statement:
            case ast.FunctionDef(decorator_list=[decorator, *_]):
                raise Refusal(decorator.lineno, "a decorator cannot be read: leave it out")
            case _ if statement is function:
                pass
            case ast.Assign([ast.Name(frame.TABLE)], table):
                with refusing(statement.lineno):
                    given = decode_parts(TABLE, _literal(table), frame.INPUT_PARTS + frame.OUTPUT_PARTS)
            case ast.Assign() | ast.AnnAssign():
                constants.append(statement)
            case ast.Import([ast.alias(name, None | "np")]) | ast.ImportFrom(name) if name in _MODULES:
                pass
            case _ if not is_remark(statement):
                reason = "beside one plain function, there can only be constants, and imports of math or numpy"
                raise Refusal(statement.lineno, reason)
    return function, constants, given


def _warn_of_lost_assignments(function: ast.FunctionDef, body: list[ast.stmt]) -> None:
    """Rules print `action = idle`, and an edit that copies this under an `if` has no effect."""
    read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for node in (node for statement in body if isinstance(statement, ast.If) for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id not in read:
            warn_user(f"line {node.lineno}: {node.id} is set but never used. Did you mean `return`?")


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise Refusal(node.lineno, "only plain numbers, texts, lists and dicts can stand here") from None


def _options(annotation: ast.expr | None) -> list[Any] | None:
    """Those that an annotation lists, if it does."""
    match annotation:
        case ast.List(listed) | ast.Tuple(listed):
            return list(map(_literal, listed))
        case ast.Subscript(ast.Name("Literal") | ast.Attribute(_, "Literal"), inside):
            return _options(inside) if isinstance(inside, ast.List | ast.Tuple) else [_literal(inside)]
        case ast.Call(ast.Name("range"), [_] | [_, _] as ends, []):
            limits = [checks.integer("an end of a range", _literal(end), -_MAX_FEATURES, _MAX_FEATURES) for end in ends]
            return list(range(*limits))
        case None | ast.Name() | ast.Constant() | ast.Attribute(ast.Name()) | ast.Subscript():
            return None
    raise ValueError("an annotation must be a type, a list of options, a Literal or a range")


def _spread_vector(function: ast.FunctionDef, length: int | None) -> str | None:
    """If the only argument is indexed or unpacked, replace it by one for each of its entries, and return its name."""
    if len(function.args.args) != 1 or function.args.posonlyargs or function.args.kwonlyargs:
        return None
    vector = function.args.args[0].arg
    names: list[str] = []
    indices: list[Any] = []
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], ast.Name(name)) if name == vector:
                names = [getattr(target, "id", "_") for target in targets]
            case ast.Subscript(ast.Name(name), index) if name == vector:
                indices.append(index.value if isinstance(index, ast.Constant) else None)
    if not (names or indices):
        return None
    if length is None:
        if not (names or all(isinstance(index, int) for index in indices)):
            raise ValueError(f"pass n_features, since the indices of {vector} do not show its length")
        length = len(names) or max(indices) + 1
    length = checks.integer("n_features", length, 1, _MAX_FEATURES)
    named = {place: name for name, place in zip(names, range(length), strict=False) if name != "_"}
    function.args.args = [ast.arg(named.get(place, f"{vector}[{place}]")) for place in range(length)]
    return vector


def _inputs(function: ast.FunctionDef, given: dict[str, Any]) -> tuple[FrozenTree, list[Argument], dict[str, Any]]:
    """A tree of one leaf with the function's features, the function's arguments, and their values as variables."""
    signature = function.args
    parameters = signature.posonlyargs + signature.args + signature.kwonlyargs
    n_defaults = len(signature.defaults) + sum(default is not None for default in signature.kw_defaults)
    if given.get("masked") and parameters and parameters[-1].arg == "mask":
        parameters, n_defaults = parameters[:-1], n_defaults - 1
    names = [parameter.arg for parameter in parameters]
    if signature.vararg or signature.kwarg or n_defaults > 0 or not names or len(set(names)) < len(names):
        raise ValueError("the function must have one argument for each feature, without defaults, * or **")
    options: dict[str, Any] = {}
    n_features = 0
    for name, parameter in zip(names, parameters, strict=True):
        listed = options[name] = _options(parameter.annotation)
        if listed is not None and not 0 < len(listed) == len({one for one in listed if type(one) in (str, int)}):
            raise ValueError(f"the options of {name} must be different texts or whole numbers, got {listed!r:.80}")
        n_features = checks.integer("the number of features", n_features + len(listed or [0]), 1, _MAX_FEATURES)

    parts = {key: given[key] for key in frame.INPUT_PARTS if key in given}
    if "columns" in parts:
        n_features = sum(len(column.feature_names) for column in parts["columns"])
    else:
        parts = frame.named_by_signature(options) | parts
    try:
        blank = FrozenTree.from_arrays(np.empty((0, n_features)), [], [[0]], **parts)
    except ValueError as error:
        raise ValueError(f"the arguments do not fit {TABLE}: {error}") from None
    written = [argument.name for argument in frame.arguments_of(blank)]
    if len(written) != len(names) or (written != names and sorted(written) == sorted(names)):
        raise ValueError(f"the arguments must be those of {TABLE}, {written!r:.200}, got {names!r:.200}")

    arguments = []
    variables: dict[str, Any] = {}
    for argument, parameter in zip(frame.arguments_of(blank, names), parameters, strict=True):
        name, own, listed, gap = argument
        if own.column is None and len(options[name] or [0]) != len(own.features):
            raise ValueError(f"{name} must have the options of {TABLE}, {listed!r:.200}")
        listed = listed if own.column else options[name]
        arguments.append(argument._replace(options=listed))
        is_flag = own.kind == "flag" or getattr(parameter.annotation, "id", None) == "bool"
        plain = Linear({own.features[0]: 1.0}, is_flag=is_flag)
        variables[name] = dict(zip(listed, own.features, strict=True)) if listed else plain
        if gap:
            variables[gap] = Linear({own.features[1]: 1.0}, is_flag=True, fills=(own.features[0], own.fill))
    return blank, arguments, variables


def _without_frame(
    function: ast.FunctionDef, arguments: list[Argument], given: dict[str, Any]
) -> tuple[list[ast.stmt], str | None]:
    """The statements that do not follow from the table, and the name of the helper if there is one."""
    body = [statement for statement in function.body if not is_remark(statement)]
    lines = [line for argument in arguments for line in frame.encoding_lines(argument)]
    helper = None
    if "output_map" in given and any(isinstance(statement, ast.FunctionDef) for statement in body):
        lines += frame.helper_lines(given["output_map"], given.get("class_names"), given.get("masked"))
        helper = frame.HELPERS[given["output_map"].kind]
    for wanted in ast.parse("\n".join(lines)).body:
        found = body.pop(0) if body else ast.Pass(lineno=function.lineno)
        if ast.dump(wanted) != ast.dump(found):
            raise Refusal(found.lineno, f"it must agree with {TABLE}, so change both or neither: {ast.unparse(wanted)}")

    guards = {ast.dump(ast.parse(test, mode="eval").body) for test in frame.guards(arguments)}
    others = []
    for statement in body:
        match statement:
            case ast.If(test, [ast.Raise()], []):  # a tree needs no guard, so the text may have any of them
                if ast.dump(test) not in guards:
                    reason = "only to_python's checks may raise, and they must agree with the arguments"
                    raise Refusal(statement.lineno, f"{reason}: change this one, or delete it")
            case _:
                others.append(statement)
    return others, helper


class _Fork(NamedTuple):
    test: Test
    sides: list[Any]


class _Reader(Path):
    """Follows the statements, and at each new condition takes first one answer and then the other."""

    def __init__(self, statements: list[ast.stmt], arguments: list[Argument], helper: str | None, end: int) -> None:
        super().__init__(helper)
        n_nodes, n_ifs = count_allowed(statements)
        self._max_steps = _STEPS_PER_NODE * n_nodes + _FURTHER_STEPS
        self._splits_left = n_ifs + _MAX_FURTHER_SPLITS
        self._categories = [set(own.input.features) for own in arguments if own.options and not own.input.column]
        self._last_line = end

    def take_clips(self, body: list[ast.stmt], arguments: list[Argument], n_features: int) -> np.ndarray:
        """(2, features) the `input_clip` in first statements like `x = min(x, 5)`, which leave `body`."""
        clip = open_box(n_features)
        numbers = {argument.name: argument for argument in arguments if not argument.options}
        with suppress(Undecided):
            while body and isinstance(first := body[0], ast.Assign) and len(first.targets) == 1:
                with refusing(first.lineno):
                    value = self.value(first.value)
                if not (isinstance(first.targets[0], ast.Name) and isinstance(value, Linear)):
                    break
                if argument := numbers.get(first.targets[0].id):
                    feature = argument.input.features[0]
                    if (value.weights, value.constant) != ({feature: 1.0}, 0):
                        break
                    clip[:, feature] = clip[:, feature].clip(value.low, value.high)
                    value = Linear(value.weights)
                    if argument.gap:
                        fills = feature, float(np.clip(argument.input.fill, *clip[:, feature]))
                        self.variables[argument.gap] = self.variables[argument.gap]._replace(fills=fills)
                elif value.weights:
                    break
                self.variables[first.targets[0].id] = value
                del body[0]
        return clip

    def grow(self, waiting: list[ast.stmt]) -> _Fork | Returned:
        """The subtree for the statements that are `waiting`, the next one last."""
        try:
            while waiting:
                if leaf := self.follow(statement := waiting.pop(), waiting):
                    return leaf
            raise Refusal(self._last_line, "a path reaches the end of the function without a return")
        except Undecided as undecided:
            test, variables, decided = undecided.args[0], self.variables, self.decided
        if len(decided) >= topology.MAX_DEPTH:
            raise Refusal(statement.lineno, f"a path has more than {topology.MAX_DEPTH} conditions")
        self._splits_left -= 1
        sides = []
        for answer in (True, False):
            self.variables, self.decided = dict(variables), decided | {test: answer}
            try:
                sides.append(self.grow([*waiting, statement]))
            except Refusal:  # a side that no option takes, as after an `elif` for the last one, needs no return
                if self._leaves_options(decided | {test: answer}) or not self._leaves_options(decided):
                    raise
        return _Fork(test, sides) if len(sides) == 2 else sides[0]

    def _leaves_options(self, decided: dict[Test, bool]) -> bool:
        """Whether each category has an option that agrees with these decisions."""
        for options in self._categories:
            left = options
            for test, answer in decided.items():
                if options.issuperset(weights := dict(test.terms)):
                    self.steps += len(left) // TERMS_PER_STEP
                    left = {option for option in left if (weights.get(option, 0) <= test.threshold) == answer}
            if not left:
                return False
        return True

    def follow(self, statement: ast.stmt, waiting: list[ast.stmt]) -> Returned | None:
        """Take one statement. Returns the leaf, if it ends the path."""
        with refusing(statement.lineno):
            self.steps += 1
            if self.steps > self._max_steps or self._splits_left < 0:
                raise ValueError(
                    "the tree grows too large, since all that follows an and, an or, an abs or an if without a return "
                    f"is repeated for each case. At most {_MAX_FURTHER_SPLITS:,} splits can be added so"
                )
            match statement:
                case ast.If(test, body, otherwise):
                    waiting += reversed(body if self.holds(test) else otherwise)
                case ast.Return(ast.expr() as result):
                    value = self.value(result)
                    outputs = value if isinstance(value, list) else [value]
                    outputs = [own if isinstance(own, str | Mapped) else self.settled(own) for own in outputs]
                    return Returned(statement.lineno, outputs)
                case ast.Assign([ast.Name(name)], result) | ast.AnnAssign(ast.Name(name), _, ast.expr() as result):
                    self.variables[name] = self.value(result)
                case ast.AugAssign(ast.Name(name), operator, result):
                    self.variables[name] = self.value(ast.BinOp(ast.Name(name), operator, result))
                case ast.Assign([ast.Tuple(targets) | ast.List(targets)], result):
                    names, values = [own.id for own in targets if isinstance(own, ast.Name)], self.value(result)
                    if not (isinstance(values, list) and len(values) == len(names) == len(targets)):
                        raise ValueError(f"there must be {len(targets)} names here, which get as many values")
                    self.steps += len(values)
                    self.variables |= dict(zip(names, values, strict=True))
                case ast.Return():
                    raise ValueError("a return must give a value")
                case _ if not isinstance(statement, ast.Pass | ast.Expr):
                    raise ValueError("an assignment must give a value to each of its names, as in `gain = 2`")
        return None
