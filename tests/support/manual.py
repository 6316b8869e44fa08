"""The manual's pages, and their blocks of code."""

import re
from typing import NamedTuple

from support.processes import TESTS

ROOT = TESTS.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    place: str
    code: str


def blocks(*languages):
    return [
        Block(f"{path.name}:{text.count(chr(10), 0, found.start()) + 2}", found[2])
        for path, text in PAGES.items()
        for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        if found[1] in languages
    ]
