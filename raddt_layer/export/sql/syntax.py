"""The pieces of a SQL query, written so that SQLite and DuckDB read them alike and stay within their limits."""

from collections.abc import Iterable, Sequence

# A chain of n additions is an expression of depth n. Both engines refuse a depth of 1,000, and DuckDB takes seconds to
# plan one of a few hundred. So longer chains than this are bracketed in groups.
_LONGEST_CHAIN = 16
_LINE_WIDTH = 100
# An engine may paste a step's expressions into every place that uses them, which multiplies the work. It cannot do so
# across an OFFSET, and SQLite accepts no OFFSET without a LIMIT.
_FENCE = "LIMIT 1000000000000000000 OFFSET 0 /* keeps every row, and has this step computed once */"
# Marks our own line breaks until the end, so that indenting never changes a name or a level that holds a newline.
_BREAK = "\0"


def identifier(name: str) -> str:
    if not name:
        raise ValueError("SQL cannot name a table or a column ''")
    return text(name, '"')


def text(value: str, quote: str = "'") -> str:
    if _BREAK in value:
        raise ValueError(f"SQL cannot hold the character NUL, got {value!r}")
    return quote + value.replace(quote, 2 * quote) + quote


def number(value: float) -> str:
    """With an exponent, which makes it a double. DuckDB reads 0.1 as a DECIMAL, and both read 1 as an integer."""
    digits = repr(float(value) + 0.0).removesuffix(".0")  # adding 0 turns a negative zero into 0
    return digits if "e" in digits else f"{digits}e0"


def folded(name: str) -> bytes:
    """Two names are the same to the engines if this is. They ignore the case of ASCII letters only."""
    return name.encode().lower()


class Names:
    """Hands out identifiers that differ from each other by more than their case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {folded(name) for name in taken}

    def new(self, wanted: str) -> str:
        name = wanted
        count = 1
        while not name or folded(name) in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(folded(name))
        return identifier(name)


def lines(*parts: str) -> str:
    return _BREAK.join(parts)


def indented(code: str) -> str:
    return "  " + code.replace(_BREAK, _BREAK + "  ")


def chain(operator: str, parts: Sequence[str]) -> str:
    """The parts joined by + or AND, on one line if they fit."""
    while len(parts) > _LONGEST_CHAIN:
        starts = range(0, len(parts), _LONGEST_CHAIN)
        parts = [f"({chain(operator, parts[start : start + _LONGEST_CHAIN])})" for start in starts]
    gap = " " if sum(map(len, parts)) <= _LINE_WIDTH else _BREAK + "    "
    first, *others = parts
    signed = [f"- {part[1:]}" if operator == "+" and part[0] == "-" else f"{operator} {part}" for part in others]
    return gap.join([first, *signed])


def case(branches: Sequence[tuple[str, str]], otherwise: str = "", subject: str = "") -> str:
    """A CASE with one (WHEN, THEN) a line. Where none holds it gives `otherwise`, or NULL."""
    if otherwise and not branches:
        return otherwise
    clauses = [(f"WHEN {test} THEN", result) for test, result in branches] + [("ELSE", otherwise)] * bool(otherwise)
    texts = [lines(start, indented(result)) if _BREAK in result else f"{start} {result}" for start, result in clauses]
    return lines(f"CASE {subject}".rstrip(), *map(indented, texts), "END")


def inline_case(branches: Sequence[tuple[str, str]], otherwise: str) -> str:
    """A CASE on one line."""
    clauses = " ".join(f"WHEN {condition} THEN {result}" for condition, result in branches)
    return f"CASE {clauses} ELSE {otherwise} END" if branches else otherwise


def clipped(value: str, low: float, high: float) -> str:
    """By CASE, since SQLite has no GREATEST. NULL stays NULL. A bound may be infinite."""
    bounds = [(sign, number(bound)) for sign, bound in (("<", low), (">", high)) if abs(bound) < float("inf")]
    return inline_case([(f"{value} {sign} {bound}", bound) for sign, bound in bounds], value)


class Query:
    """A chain of named steps, each a SELECT from the one before, which pass the kept columns along."""

    def __init__(self, table: Sequence[str], keep: Sequence[str]) -> None:
        self.names = Names(taken=["true", "false"])  # for the steps' columns. SQLite renames one that is called so
        self._step_names = Names(taken=table)
        self._source = ".".join(map(identifier, table)) + " AS t"
        self._steps: list[str] = []
        self._keep = keep
        self._kept = {self.names.new(f"kept {name}"): self.table_column(name) for name in keep}

    @staticmethod
    def table_column(name: str) -> str:
        """For the first step. Without the table's alias, SQLite would read the name of a missing column as text."""
        return f"t.{identifier(name)}"

    def step(self, title: str, columns: dict[str, str], passed: Iterable[str] = (), *, once: bool = True) -> None:
        """Add a step that passes on some columns, and has these expressions by alias. `once` is for dear ones."""
        select = self._select(self._kept | {alias: alias for alias in passed} | columns)
        self._source = self._step_names.new(title)
        self._steps.append(lines(f"{self._source} AS (", indented(lines(select, _FENCE) if once else select), ")"))
        self._kept = {alias: alias for alias in self._kept}

    def finish(self, results: Sequence[tuple[str, str]]) -> str:
        """The whole query, with the kept columns and then these (name, expression)."""
        names = Names()
        columns = [*zip(self._keep, self._kept.values(), strict=True), *results]
        select = self._select({names.new(name): expression for name, expression in columns})
        return lines("WITH " + f",{_BREAK}".join(self._steps), select, "").replace(_BREAK, "\n")

    def _select(self, columns: dict[str, str]) -> str:
        items = [alias if alias == expression else f"{expression} AS {alias}" for alias, expression in columns.items()]
        return lines("SELECT", indented(f",{_BREAK}".join(items)), f"FROM {self._source}")
