"""The snippets of a page of the manual, and whether each prints what the page shows.

A `text` block right after a snippet is its output. Words must be equal, and numbers within 2 % or one unit of their
last decimal. `...` stands for any text. Another processor rounds differently, and so trains another tree: the line
`<!-- trained: within 10 % -->` before a block gives its numbers that much, and lets its rules be any rules.
"""

import re
from decimal import Decimal
from typing import NamedTuple

import pytest

SNIPPET = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\s*(?:<!-- trained: within (?P<percent>\d+) % -->\s*)?^```text\n(?P<shown>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)
NUMBER = r"(?<![\w.])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)"
RULES = re.compile(r"^IF .*\n(?:(?:IF |ELSE| ).*\n)*", re.MULTILINE)


class Snippet(NamedTuple):
    code: str
    percent: str  # empty unless the snippet trains
    shown: str

    def assert_shows(self, printed):
        shown, words = self.shown, printed
        if self.percent:
            shown, words = RULES.sub("RULES\n", shown), RULES.sub("RULES\n", words)
        shown, words = " ".join(shown.split()), " ".join(words.split())
        parts = re.split(NUMBER, shown)
        pattern = NUMBER.join(".*?".join(map(re.escape, re.split(r" ?\.\.\. ?", text))) for text in parts[::2])
        message = f"the manual shows\n{self.shown}\nbut\n{self.code}\nprints\n{printed}"
        match = re.fullmatch(pattern, words)
        assert match, message
        for expected, actual in zip(parts[1::2], match.groups(), strict=True):
            expected = Decimal(expected.replace(",", ""))
            last_decimal = 0 if expected.as_tuple().exponent == 0 else 1.001 * 10.0 ** expected.as_tuple().exponent
            near = pytest.approx(float(expected), rel=int(self.percent or 2) / 100, abs=last_decimal)
            assert float(actual.replace(",", "")) == near, message


def snippets(text):
    return [Snippet(*groups) for groups in SNIPPET.findall(text)]
