"""Imports follow the data, as docs/architecture.md lays it out."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_each_part_imports_only_from_those_before_it():
    table = (ROOT / "docs/architecture.md").read_text().split("\n\n")[2]
    order = re.findall(r"`(\w+)/?`", " ".join(row.split("|")[1] for row in table.split("\n")[2:]))
    upward = set()
    for path in (ROOT / "melding").rglob("*.py"):
        part = path.relative_to(ROOT / "melding").parts[0].removesuffix(".py")
        for first, *rest in imported(path):
            assert first != "submodels"
            inner = first == "melding" and rest and rest[0] in order and not part.startswith("__")
            if inner and order.index(rest[0]) > order.index(part):
                upward.add((part, rest[0]))
    assert upward == {("meld", "report")}, "only a Meld's notebook display looks down the table"
