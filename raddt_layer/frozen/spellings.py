"""Which cells are the same category, although a reader of files or a database has changed their type.

Such a reader chooses a type for the whole column, so the code "007" comes as the number 7 if its batch has no "A12",
and as 7.0 if it has a gap. A cell that is still text is matched by `places_by_text`, and any other by `places_by_form`.
"""

import math
import numbers
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

Value = str | bool | int | float  # a category, as JSON holds it
Form = str | float  # a cell that is not text: a float as it is, and an integer or a boolean as SQL writes it

_BOOLEAN_OF_WORD = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0"], "false"),
}
_NUMBER_OF_BOOLEAN = {"true": "1", "false": "0"}
_END = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?|-?inf"
_INTERVAL = re.compile(rf"([\[(])({_END}), ({_END})([\])])")  # as pandas writes one
_DAY = re.compile(r"(\d{4}-\d\d-\d\d)( 00:00:00)?")
_DIGIT_OR_ZONE = re.compile(r"([-+]\d\d:\d\d$)|\d")


def is_value(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def as_value(cell: Any) -> Value:
    """A category in a type that JSON holds. Any other, such as an interval of `pd.cut`, is known by its text."""
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, numbers.Integral) and not isinstance(cell, np.timedelta64):
        return int(cell)
    return float(cell) if isinstance(cell, float | np.floating) and np.isfinite(cell) else str(cell)


def spelling(cell: Any) -> str:
    """The text by which a category is known. It is the same for 1, 1.0 and "1"."""
    if isinstance(cell, str):
        return cell
    value = as_value(cell)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def places_by_text(categories: Sequence[Value]) -> dict[str, int]:
    """From each text that stands for just one of the categories to its place. A category's own spelling comes first."""
    own = {spelling(category): place for place, category in enumerate(categories)}
    others = _places_by(_other_spellings, categories)
    return own | {text: places[0] for text, places in others.items() if len(places) == 1 and text not in own}


def places_by_form(categories: Sequence[Value]) -> dict[Form, list[int]]:
    """From each form that a change of type can give to the places of all the categories that would have it."""
    return _places_by(_forms, categories)


def first_in_other_notation(time: Any, categories: Sequence[Value]) -> str | None:
    """A category that a reader may have turned into this date or time, as "8:00" into 08:00:00. None if there is none.

    There are too many notations to follow, so that is any category with a digit that is not written as `time` is.
    """
    notation = _notation(str(time))
    for text in map(spelling, categories):
        if re.search(r"\d", text) and notation not in map(_notation, [text, *_other_spellings(text)]):
            return text
    return None


def _notation(text: str) -> str:
    """The text with zeros for its digits, but for those of a time zone, since a reader may shift to another."""
    return _DIGIT_OR_ZONE.sub(lambda found: found[1] or "0", text)


def are_numbers(categories: Sequence[Value]) -> bool:
    """Whether all are numbers that a double holds exactly. Then a text, such as "7.50", is read as a number too."""
    return all(type(value) is float or (type(value) is int and abs(value) <= 2**53) for value in categories)


def number_forms(text: str) -> list[Form]:
    """What the text becomes in a column of integers, of doubles or of singles. Empty if it is no finite number."""
    try:
        number = Decimal(int(text, 0) if text.lower().startswith(("0x", "0b")) else text)
        double = float(number)
    except (ValueError, ArithmeticError):
        return []
    if not np.isfinite(double):
        return []
    if number == int(number):
        return [str(int(number)), double]
    if double.is_integer():
        return [double]
    single = np.float32(double)
    was_single = float(single) == double  # then a file holds only the digits of a single
    return [double, float(str(single)) if was_single else float(single)]


def _places_by(keys_of: Callable[[str], list[Any]], categories: Sequence[Value]) -> dict[Any, list[int]]:
    found: dict[Any, list[int]] = {}
    for place, category in enumerate(categories):
        for key in dict.fromkeys(keys_of(spelling(category))):
            found.setdefault(key, []).append(place)
    return found


def _other_spellings(text: str) -> list[str]:
    """How else the value is written. One gap in its column makes pandas write 1 as 1.0, even in an interval."""
    if re.fullmatch(r"-?\d+", text):
        return [f"{text}.0"]
    if interval := _INTERVAL.fullmatch(text):
        opening, low, high, closing = interval.groups()
        return [f"{opening}{write(float(low))}, {write(float(high))}{closing}" for write in (str, spelling)]
    if day := _DAY.fullmatch(text):
        return [day[1], f"{day[1]} 00:00:00"]
    if number := _NUMBER_OF_BOOLEAN.get(text.lower()):
        return [text.lower(), text.title(), text.upper(), number, f"{number}.0"]
    return []


def _forms(text: str) -> list[Form]:
    word = text.strip().lower()
    forms = number_forms(_NUMBER_OF_BOOLEAN.get(word, word))  # SQLite stores a boolean as a number
    return [*forms, _BOOLEAN_OF_WORD[word]] if word in _BOOLEAN_OF_WORD else forms
