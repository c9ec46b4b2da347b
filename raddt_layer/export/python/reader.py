"""`from_python`: every path through a function becomes a leaf."""

import ast
import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ... import checks, topology
from ...frozen.document import decode_parts
from ...frozen.regions import open_box
from ...frozen.tree import FrozenTree
from . import frame
from .expressions import TERMS_PER_STEP, Discrete, Linear, Mapped, Path, Test, Undecided
from .frame import TABLE, Argument
from .leaves import Returned, leaf_parts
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
        blank, arguments, flags = _inputs(function, given)
        if n_features not in (None, blank.n_features):
            raise ValueError(f"n_features must be None or the {blank.n_features} of the arguments, got {n_features!r}")
        if action_names is None and "class_names" not in given:
            action_names = _options(function.returns)
    body, helper = _without_frame(function, arguments, given)
    reader = _Reader(*count_allowed(constants + body), arguments)

    path = Path({})
    for statement in constants:
        reader.follow(statement, path, [])
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            path.variables.pop(node.id, None)  # Python hides a constant from a function that assigns to its name
            if node.id == "mask" and given.get("masked"):
                raise Refusal(node.lineno, "mask must stay as the caller gave it: choose another name")
    variables = _variables(arguments, flags)
    path.variables |= {vector: list(variables.values())} if vector else variables
    path.helper = helper
    clip = _take_clips(reader, body, path, [] if vector else arguments, blank.n_features)
    for argument in arguments:
        if argument.gap and argument.column:
            value, gap = argument.features
            path.fills[gap] = value, float(np.clip(argument.column.fill or 0, *clip[:, value]))
    reader.grow(body[::-1], path, function.end_lineno or function.lineno)

    outputs = {key: given[key] for key in frame.OUTPUT_PARTS if key in given}
    parts = leaf_parts(reader.leaves, blank.n_features, outputs, action_names)
    with refusing(function.lineno):
        return blank.replace(**parts, **reader.split_parts(clip))


def _parts_of(module: list[ast.stmt]) -> tuple[ast.FunctionDef, list[ast.stmt], dict[str, Any]]:
    """The function, the assignments around it, and the fields in its table."""
    function = None
    constants: list[ast.stmt] = []
    given: dict[str, Any] = {}
    for statement in module:
        match statement:
            case ast.FunctionDef(decorator_list=[decorator, *_]):
                raise Refusal(decorator.lineno, "a decorator cannot be read: leave it out")
            case ast.FunctionDef() if function is None:
                function = statement
            case ast.Assign([ast.Name(frame.TABLE)], table):
                with refusing(statement.lineno):
                    given = decode_parts(TABLE, _literal(table), frame.INPUT_PARTS + frame.OUTPUT_PARTS)
            case ast.Assign() | ast.AnnAssign():
                constants.append(statement)
            case ast.Import([ast.alias(name, None | "np")]) | ast.ImportFrom(name) if name in _MODULES:
                pass
            case _ if not is_remark(statement):
                raise Refusal(
                    statement.lineno,
                    "beside one plain function, there can only be constants, and imports of math or numpy",
                )
    if function is None:
        raise ValueError("source must define a function, such as `def policy(angle, spin): ...`, got none")
    return function, constants, given


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise Refusal(node.lineno, "only plain numbers, texts, lists and dicts can stand here") from None


def _options(annotation: ast.expr | None) -> list[Any] | None:
    """Those that an annotation lists, if it does."""
    match annotation:
        case ast.Subscript(ast.Name("Literal") | ast.Attribute(_, "Literal"), listed) | (
            (ast.List() | ast.Tuple()) as listed
        ):
            options = _literal(listed)
            return list(options) if isinstance(options, list | tuple) else [options]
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


def _inputs(function: ast.FunctionDef, given: dict[str, Any]) -> tuple[FrozenTree, list[Argument], set[str]]:
    """A tree of one leaf with the function's features, the function's arguments, and the names of its flags."""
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
    for parameter in parameters:
        own = options[parameter.arg] = _options(parameter.annotation)
        if own is not None and not (own and all(type(one) in (str, int) for one in own) and len(set(own)) == len(own)):
            raise ValueError(
                f"the options of {parameter.arg} must be different texts or whole numbers, got {own!r:.80}"
            )
        n_features = checks.integer("the number of features", n_features + len(own or [0]), 1, _MAX_FEATURES)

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
    arguments = frame.arguments_of(blank, names)
    for place, argument in enumerate(arguments):
        if argument.column is None:
            if len(options[argument.name] or [0]) != len(argument.features):
                raise ValueError(f"{argument.name} must have the options of {TABLE}, {argument.options!r:.200}")
            arguments[place] = argument._replace(options=options[argument.name])
    flags = {own.arg for own in parameters if isinstance(own.annotation, ast.Name) and own.annotation.id == "bool"}
    return blank, arguments, flags | {own.name for own in arguments if own.column and own.column.kind == "flag"}


def _without_frame(
    function: ast.FunctionDef, arguments: list[Argument], given: dict[str, Any]
) -> tuple[list[ast.stmt], str | None]:
    """The statements after those that follow from the table, and the name of the helper if it is among those."""
    body = [statement for statement in function.body if not is_remark(statement)]
    lines = [line for argument in arguments for line in frame.encoding_lines(argument)]
    helper = None
    mapping = given.get("output_map")
    if mapping is not None and any(isinstance(statement, ast.FunctionDef) for statement in body):
        lines += frame.helper_lines(mapping, given.get("class_names"), bool(given.get("masked")))
        helper = frame.HELPERS[mapping.kind]
    expected = ast.parse("\n".join(lines)).body
    for wanted, found in zip(expected, [*body, ast.Pass(lineno=function.lineno)], strict=False):
        if _dump(wanted) != _dump(found):
            raise Refusal(found.lineno, f"it must agree with {TABLE}, so change both or neither: {ast.unparse(wanted)}")
    return _without_guards(body[len(expected) :], arguments), helper


def _without_guards(body: list[ast.stmt], arguments: list[Argument]) -> list[ast.stmt]:
    """A tree needs none, so the text may have any of them."""
    lines = frame.guard_lines([argument._replace(is_closed=bool(argument.options)) for argument in arguments])
    tests = {_dump(guard.test) for guard in ast.parse("\n".join(lines)).body if isinstance(guard, ast.If)}
    others = []
    for statement in body:
        match statement:
            case ast.If(test, [ast.Raise()], []):
                if _dump(test) not in tests:
                    reason = "only to_python's checks may raise, and they must agree with the arguments"
                    raise Refusal(statement.lineno, f"{reason}: change this one, or delete it")
            case _:
                others.append(statement)
    return others


def _dump(node: ast.AST) -> str | None:
    with suppress(RecursionError):
        return ast.dump(node)
    return None


def _variables(arguments: list[Argument], flags: set[str]) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for name, features, options, _, gap, _ in arguments:
        plain = Linear({features[0]: 1.0}, is_flag=name in flags)
        variables[name] = plain if options is None else Discrete(dict(zip(options, features, strict=True)))
        if gap is not None:
            variables[gap] = Linear({features[1]: 1.0}, is_flag=True)
    return variables


def _take_clips(
    reader: "_Reader", body: list[ast.stmt], path: Path, arguments: list[Argument], n_features: int
) -> np.ndarray:
    """(2, features) the `input_clip` in first statements like `x = min(x, 5)`, which leave `body`."""
    clip = open_box(n_features)
    feature_of = {argument.name: argument.features[0] for argument in arguments if argument.options is None}
    with suppress(Undecided):
        while body and isinstance(body[0], ast.Assign) and isinstance(target := body[0].targets[0], ast.Name):
            with refusing(body[0].lineno):
                value = path.value(body[0].value)
            feature = feature_of.get(target.id)
            if not isinstance(value, Linear) or len(body[0].targets) > 1:
                break
            if feature is not None and (value.weights, value.constant) == ({feature: 1.0}, 0):
                clip[:, feature] = clip[:, feature].clip(value.low, value.high)
                path.variables[target.id] = Linear(value.weights)
            elif feature is None and not value.weights:
                reader.follow(body[0], path, [])
            else:
                break
            del body[0]
    return clip


class _Reader:
    """Follows the statements, and parts ways at each new condition. It gathers splits and `leaves` in that order."""

    def __init__(self, n_nodes: int, n_ifs: int, arguments: list[Argument]) -> None:
        listed = [frozenset(own.features) for own in arguments if own.options and own.column is None]
        self._options_beside = {feature: options for options in listed for feature in options}
        self._tests: list[Test] = []
        self._children: list[list[int]] = []
        self.leaves: list[Returned] = []
        self._steps_left = _STEPS_PER_NODE * n_nodes + _FURTHER_STEPS
        self._max_splits = n_ifs + _MAX_FURTHER_SPLITS

    def grow(self, waiting: list[ast.stmt], path: Path, last_line: int) -> int:
        """The node for the statements that are `waiting`, the next one last. Leaves count from -1 downwards."""
        while waiting:
            statement = waiting.pop()
            try:
                if self.follow(statement, path, waiting):
                    return -len(self.leaves)
            except Undecided as undecided:
                if len(path.decided) >= topology.MAX_DEPTH:
                    raise Refusal(statement.lineno, f"a path has more than {topology.MAX_DEPTH} conditions") from None
                test = undecided.args[0]
                break
        else:
            raise Refusal(last_line, "a path reaches the end of the function without a return")
        split, n_leaves = len(self._tests), len(self.leaves)
        self._tests.append(test)
        self._children.append([0, 0])
        options, branches = self._branches(path, test)
        is_void = [bool(options) and options <= branch.ruled_out for branch in branches]
        for side in (1, 0) if is_void[1] else (0, 1):
            try:
                self._children[split][side] = self.grow([*waiting, statement], branches[side], last_line)
            except Refusal:
                if not is_void[side] or all(is_void):
                    raise
                # No option leads here, as after an `elif` for the last one. So it needs neither a return nor a split.
                del self._tests[split:], self._children[split:], self.leaves[n_leaves:]
                return self.grow([*waiting, statement], branches[1 - side], last_line)
        return split

    def _branches(self, path: Path, test: Test) -> tuple[frozenset[int], list[Path]]:
        """The options of the argument that the test is about, if it is about just one; and the left and right path."""
        weights = dict(test.terms)
        options = self._options_beside.get(test.terms[0][0], frozenset())
        options = options if weights.keys() <= options else frozenset()
        branches = [copy.copy(path), copy.copy(path)]
        for branch, answer in zip(branches, (True, False), strict=True):
            branch.variables, branch.decided = dict(path.variables), path.decided | {test: answer}
            branch.ruled_out |= {own for own in options if (weights.get(own, 0) <= test.threshold) != answer}
            branch.steps += len(branch.ruled_out) // TERMS_PER_STEP
        return options, branches

    def follow(self, statement: ast.stmt, path: Path, waiting: list[ast.stmt]) -> bool:
        """Take one statement. Returns whether it ended the path."""
        with refusing(statement.lineno):
            self._steps_left -= path.steps + 1
            path.steps = 0
            if self._steps_left < 0 or len(self._tests) > self._max_splits:
                raise ValueError(
                    "the tree grows too large, since all that follows an and, an or, an abs or an if without a return "
                    f"is repeated for each case. At most {_MAX_FURTHER_SPLITS:,} splits can be added so"
                )
            match statement:
                case ast.If(test, body, otherwise):
                    waiting += reversed(body if path.holds(test) else otherwise)
                case ast.Return(ast.expr() as result):
                    value = path.value(result)
                    outputs = value if isinstance(value, list) else [value]
                    outputs = [own if isinstance(own, str | Mapped) else path.settled(own) for own in outputs]
                    self.leaves.append(Returned(statement.lineno, outputs))
                    return True
                case ast.Assign([ast.Name(name)], result) | ast.AnnAssign(ast.Name(name), _, ast.expr() as result):
                    path.variables[name] = path.value(result)
                case ast.AugAssign(ast.Name(name), operator, result):
                    path.variables[name] = path.value(ast.BinOp(ast.Name(name), operator, result))
                case ast.Assign([ast.Tuple(targets) | ast.List(targets)], result) if all(
                    isinstance(target, ast.Name) for target in targets
                ):
                    values = path.value(result)
                    if not isinstance(values, list) or len(values) != len(targets):
                        raise ValueError(f"these {len(targets)} names must get as many values")
                    path.steps += len(values)
                    path.variables |= dict(zip(map(ast.unparse, targets), values, strict=True))
                case ast.Return():
                    raise ValueError("a return must give a value")
                case _ if not isinstance(statement, ast.Pass | ast.Expr):
                    raise ValueError("an assignment must give a value to each of its names, as in `gain = 2`")
        return False

    def split_parts(self, clip: np.ndarray) -> dict[str, Any]:
        """The fields of a tree for the splits, after this clip (2, features)."""
        weight = np.zeros((len(self._tests), clip.shape[1]))
        for split, test in enumerate(self._tests):
            features, values = zip(*test.terms, strict=True)
            weight[split, list(features)] = values
        children = np.reshape(self._children, (-1, 2))
        left, right = np.where(children < 0, len(children) - 1 - children, children).T
        return {
            "left": left,
            "right": right,
            "split_weight": weight,
            "split_threshold": [test.threshold for test in self._tests],
            "input_clip": clip if np.isfinite(clip).any() else None,
        }
