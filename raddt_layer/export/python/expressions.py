"""What an expression is on one path through the function, as a formula of the features. Nothing is ever run.

A comparison that the path has not yet decided raises `Undecided`. The reader then makes it a split, and asks again for
each answer. So `and`, `or`, `abs`, `min` and `max` need only be followed in Python's own order.
"""

import ast
import math
from functools import reduce
from typing import Any, NamedTuple

from .syntax import function_of

_CONSTANTS = {"pi": math.pi, "tau": math.tau, "e": math.e, "inf": math.inf}
TERMS_PER_STEP = 50  # copying so many takes about as long as reading one node


class Linear(NamedTuple):
    """`weights @ x + constant`, kept within `low` and `high`.

    A *flag* is known to be 0 or 1. One that marks a number's gaps `fills` that number's feature with a value.
    """

    weights: dict[int, float]
    constant: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    is_flag: bool = False
    fills: tuple[int, float] | None = None

    def times(self, factor: float, divisor: float = 1.0) -> "Linear":
        if factor == 0:
            return number(0)
        low, high = sorted([self.low * factor / divisor, self.high * factor / divisor])
        weights = {feature: weight * factor / divisor for feature, weight in self.weights.items()}
        return Linear(weights, self.constant * factor / divisor, low, high)


def number(value: float) -> Linear:
    return Linear({}, float(value))


class Mapped(NamedTuple):
    """A call of the helper that stands for the output map."""

    values: list[Linear]


class Test(NamedTuple):
    """A split: the sum over `terms`, which are (feature, weight), is at most the threshold."""

    terms: tuple[tuple[int, float], ...]
    threshold: float


class Undecided(Exception):
    """Its argument is the `Test` that the path has not met."""


class Path:
    """The variables and the decisions at one place in the function.

    A value is a `Linear`, a text, a `Mapped`, a list of those, or for a category a dict with each option's feature.
    What is none of them raises ValueError.
    """

    def __init__(self, helper: str | None) -> None:
        self.variables: dict[str, Any] = {}
        self.decided: dict[Test, bool] = {}
        self.helper = helper  # the name of the inner function for the output map, if there is one
        self.steps = 0  # how much was computed so far

    def value(self, node: ast.expr) -> Any:
        self.steps += 1
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.Constant(int(value) | float(value)):
                return number(value)
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                raise ValueError(f"{name!r:.80} is no argument, and has no value here")
            case ast.Attribute(_, name) if name in _CONSTANTS:
                return number(_CONSTANTS[name])
            case ast.Tuple(entries) | ast.List(entries) | ast.Set(entries):
                return [self.value(entry) for entry in entries]
            case ast.Subscript(whole, place):
                return self._entry(self.value(whole), self.linear(self.value(place)))
            case ast.BinOp():
                return self._arithmetic(node)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return self.linear(self.value(operand)).times(-1 if isinstance(sign, ast.USub) else 1)
            case ast.UnaryOp(ast.Not(), operand):
                return number(not self.holds(operand))
            case ast.IfExp(test, body, otherwise):
                return self.value(body if self.holds(test) else otherwise)
            case ast.BoolOp(ast.Or(), [test, ast.Name(name)]) if merged := self._or_missing(test, name):
                return merged
            case ast.BoolOp(operator, [*firsts, last]):
                for value in map(self.value, firsts):
                    if self._is_true(value) == isinstance(operator, ast.Or):
                        return value
                return self.value(last)
            case ast.Compare(left, operators, others):
                operand = self.value(left)
                for index, (relation, other) in enumerate(zip(operators, others, strict=True), 1):
                    previous, operand = operand, self.value(other)
                    result = self._compare(previous, relation, operand)
                    if index < len(others) and not self._is_true(result):
                        return number(0)
                return result
            case ast.Call(called, arguments) if arguments and getattr(called, "id", None) not in self.variables:
                return self._call(function_of(node), [self.value(argument) for argument in arguments])
        raise ValueError("it is not a linear formula, a comparison or an action")

    def linear(self, value: Any) -> Linear:
        """As a number. An argument whose options are numbers is the sum of each times its feature."""
        if isinstance(value, dict) and not any(isinstance(option, str) for option in value):
            return Linear({feature: float(option) for option, feature in value.items() if option})
        if not isinstance(value, Linear):
            raise ValueError("a number is needed here, and not a text, a category, a tuple or a finished output")
        return value

    def settled(self, value: Any) -> Linear:
        """As an output. A flag becomes a split, so that it can be a discrete action."""
        value = self.linear(value)
        return number(self._is_true(value)) if value.is_flag else value

    def holds(self, node: ast.expr) -> bool:
        return self._is_true(self.value(node))

    def _is_true(self, value: Any) -> bool:
        value = self.linear(value)
        return self._at_most(number(0.5), value) if value.is_flag else not self._equal(value, number(0))

    def _at_most(self, small: Linear, large: Linear) -> bool:
        """All four comparisons come to this one, with their sides or their answer swapped. So a tie stays exact."""
        if not (small.weights or large.weights):
            return small.constant <= large.constant
        excess = self._add(self._unclipped(small), self._unclipped(large).times(-1))
        if not all(map(math.isfinite, excess.weights.values())) or math.isnan(excess.constant):
            raise ValueError("its numbers must be finite")
        if not excess.weights or math.isinf(excess.constant):
            return excess.constant <= 0
        test = Test(tuple(sorted(excess.weights.items())), 0.0 - excess.constant)
        if test not in self.decided:
            raise Undecided(test)
        return self.decided[test]

    def _equal(self, first: Linear, second: Linear) -> bool:
        if first.is_flag and not second.weights:
            return self._is_true(first) == second.constant
        return self._at_most(first, second) and self._at_most(second, first)

    def _unclipped(self, value: Linear) -> Linear:
        """The piece of a clipped formula that holds on this path."""
        plain = Linear(value.weights, value.constant)
        if value.low > -math.inf and self._at_most(plain, number(value.low)):
            return number(value.low)
        return plain if value.high == math.inf or self._at_most(plain, number(value.high)) else number(value.high)

    def _compare(self, left: Any, operator: ast.cmpop, right: Any) -> Linear:
        match operator:
            case ast.LtE() | ast.Gt():
                return number(self._at_most(self.linear(left), self.linear(right)) == isinstance(operator, ast.LtE))
            case ast.GtE() | ast.Lt():
                return number(self._at_most(self.linear(right), self.linear(left)) == isinstance(operator, ast.GtE))
            case ast.Eq() | ast.NotEq():
                found = self._among(right, [left]) if isinstance(right, dict) else self._among(left, [right])
            case ast.In() | ast.NotIn() if isinstance(right, list):
                found = self._among(left, right)
            case _:
                raise ValueError("compare with <, <=, >, >=, == or !=, or with `in` and a set")
        if isinstance(operator, ast.Eq | ast.In):
            return found
        return self._add(found.times(-1), number(1))._replace(is_flag=True)

    def _among(self, value: Any, members: list[Any]) -> Linear:
        """For a discrete argument this is a sum of its features, and so needs no split of its own in a formula."""
        self.steps += len(members)
        if isinstance(value, str):
            return number(value in members)
        if not isinstance(value, dict):
            if any(isinstance(member, str) for member in members):
                raise ValueError('to compare an argument with texts, list its options, as in `gear: ["low", "high"]`')
            return number(any(self._equal(self.linear(value), self.linear(member)) for member in members))
        options = [member if isinstance(member, str) else self._constant(member) for member in members]
        for option in options:
            if option not in value:
                raise ValueError(f"{option!r:.80} is none of the options {list(value)!r:.200}")
        return Linear({value[option]: 1.0 for option in options}, is_flag=True)

    def _or_missing(self, test: ast.expr, name: str) -> Linear | None:
        """`area <= 150 or area_missing` as one split, for two would double all below it. None for any other `or`."""
        marker = self.variables.get(name)
        if not (isinstance(marker, Linear) and marker.fills):
            return None
        match test:
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as relation], [right]):
                value, limit = self.linear(self.value(left)), self.linear(self.value(right))
            case ast.Name(flag) | ast.UnaryOp(ast.Not(), ast.Name(flag)):
                value, limit = self.linear(self.value(ast.Name(flag))), number(0.5)
                relation = ast.GtE() if isinstance(test, ast.Name) else ast.Lt()
            case _:
                return None
        feature, fill = marker.fills
        is_the_number = value == Linear({feature: 1.0}, is_flag=value.is_flag or not isinstance(test, ast.Compare))
        if not is_the_number or limit.weights or math.isinf(limit.constant):
            return None
        far = (2 * abs(fill - limit.constant) + 1) * (-1 if isinstance(relation, ast.Lt | ast.LtE) else 1)
        return self._compare(self._add(value, marker.times(far)), relation, limit)

    def _entry(self, whole: Any, index: Linear) -> Any:
        length = len(whole) if isinstance(whole, list) else 0
        if index.weights or not (-length <= index.constant < length and index.constant.is_integer()):
            raise ValueError(f"an index must be a whole constant within a vector, which here has {length} entries")
        return whole[int(index.constant)]

    def _constant(self, value: Any) -> float:
        if self.linear(value).weights:
            raise ValueError("it is not linear: a feature can only be multiplied or divided by a constant")
        return self.linear(value).constant

    def _arithmetic(self, node: ast.expr) -> Linear:
        """In a loop, since a long sum is a deep tree."""
        steps = []
        while isinstance(node, ast.BinOp):
            steps.append(node)
            node = node.left
        result = self.linear(self.value(node))
        for step in reversed(steps):
            other = self.linear(self.value(step.right))
            self.steps += (len(result.weights) + len(other.weights)) // TERMS_PER_STEP
            match step.op:
                case ast.Add() | ast.Sub():
                    result = self._add(result, other.times(-1) if isinstance(step.op, ast.Sub) else other)
                case ast.Mult():
                    factor, other = sorted([result, other], key=lambda own: (bool(own.weights), not own.is_flag))
                    result = other.times(self._is_true(factor) if factor.is_flag else self._constant(factor))
                case ast.Div():
                    result = result.times(1, self._constant(other))
                case ast.Pow():
                    result = number(math.pow(self._constant(result), self._constant(other)))
                case _:
                    raise ValueError("it is not linear: use only +, -, * and /")
        return result

    def _add(self, first: Linear, second: Linear) -> Linear:
        for clipped, shift in ((first, second), (second, first)):
            if not shift.weights:
                step = shift.constant
                low, high = (end + step if math.isfinite(end) else end for end in (clipped.low, clipped.high))
                return Linear(clipped.weights, clipped.constant + step, low, high)
        first, second = self._unclipped(first), self._unclipped(second)
        weights = dict(first.weights)
        for feature, weight in second.weights.items():
            weights[feature] = weights.get(feature, 0.0) + weight
            if weights[feature] == 0:
                del weights[feature]
        return Linear(weights, first.constant + second.constant)

    def _call(self, name: str, arguments: list[Any]) -> Any:
        self.steps += 1
        if name == "array" and len(arguments) == 1:
            return arguments[0]
        if name == "clip" and isinstance(arguments[0], list):
            return [self._call(name, [self.linear(entry), *arguments[1:]]) for entry in arguments[0]]
        values = [self.linear(argument) for argument in arguments]
        match name, values:
            case _ if name == self.helper:
                return Mapped(values)
            case "clip", [value, low, high]:
                return self._call("min", [self._larger(value, low), high])
            case "min" | "max", [_, _, *_]:
                sign = 1 if name == "max" else -1
                return reduce(self._larger, [value.times(sign) for value in values]).times(sign)
            case "abs", [value]:
                return self._larger(value.times(-1), value)
            case "float", [value]:
                return value
            case "int", [value]:
                return value if value.is_flag else number(int(self._constant(value)))
        raise ValueError(f"{name} cannot be called like this")

    def _larger(self, first: Linear, second: Linear) -> Linear:
        """A constant becomes a bound, and needs no split."""
        for value, bound in ((first, second), (second, first)):
            if not (value.weights or bound.weights):
                return number(max(value.constant, bound.constant))
            if not bound.weights:
                low, high = max(value.low, bound.constant), max(value.high, bound.constant)
                return Linear(value.weights, value.constant, low, high)
        return first if self._at_most(second, first) else second
