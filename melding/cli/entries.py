"""Values from a TOML file that know their key, so that every mistake can name it."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from melding.errors import SpecificationError


@dataclass(frozen=True)
class Entry:
    """A value and its place. The value is None where the key is absent."""

    value: Any
    file: str
    path: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return ".".join(
            part if re.fullmatch(r"[A-Za-z0-9_-]+", part) else json.dumps(part, ensure_ascii=False)
            for part in self.path
        )

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> Entry:
        return Entry((self.value or {}).get(name), self.file, (*self.path, name))

    def mistake(self, message: str) -> SpecificationError:
        return SpecificationError(": ".join(filter(None, [self.file, self.key, message])))

    def expected(self, what: str) -> SpecificationError:
        shown = json.dumps(self.value, ensure_ascii=False, default=str)
        return self.mistake(f"{f'found {shown:.60}' if self else 'missing'}. Give {what}.")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this key in front of the library's own complaints."""
        try:
            yield
        except SpecificationError as error:
            if str(error).startswith(f"{self.file}: "):
                raise
            raise self.mistake(str(error)) from error

    def table(self, what: str = "a table") -> dict[str, Entry]:
        if not isinstance(self.value, dict):
            raise self.expected(what)
        return {name: self[name] for name in self.value}

    def only(self, allowed: Iterable[str], top_level: Iterable[str] = ()) -> None:
        allowed = list(allowed)
        for name, entry in self.table().items():
            if name in allowed:
                continue
            if name in top_level:
                raise entry.mistake("this key belongs at the top, before the first [table].")
            raise entry.mistake(f"unknown key here. {_choices(name, allowed)}")

    def choice(self, allowed: Iterable[str]) -> str:
        allowed = list(allowed)
        text = self.text(f"one of {', '.join(allowed)}")
        for spelling in (text, text.lower()):
            if spelling in allowed:
                return spelling
        raise self.mistake(f"there is no {text!r:.60}. {_choices(text, allowed)}")

    def text(self, what: str = "text in quotes") -> str:
        if not isinstance(self.value, str) or not self.value.strip() or "\0" in self.value:
            raise self.expected(what)
        return self.value

    def texts(self, what: str) -> list[str]:
        """One piece of text, or a list of them."""
        values = self.value if isinstance(self.value, list) and self.value else [self.value]
        return [Entry(value, self.file, self.path).text(what) for value in values]

    def flag(self, default: bool) -> bool:
        if self and not isinstance(self.value, bool):
            raise self.expected("true or false, without quotes")
        return self.value if self else default

    def whole(self, least: int, most: int) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.expected(f"a whole number from {least} to {most:,}")
        return self.value

    def number(self) -> float:
        if not is_numeric(self.value) or isinstance(self.value, list):
            raise self.expected("a number, without quotes")
        return float(self.value)

    def numbers(self, what: str = "a number or a list of numbers, without quotes") -> Any:
        if not is_numeric(self.value):
            raise self.expected(what)
        return self.value

    def pair(self, what: str) -> tuple[Any, Any]:
        ends = self.value if isinstance(self.value, list) else []
        if len(ends) != 2 or not all(map(is_numeric, ends)):
            raise self.expected(what)
        return ends[0], ends[1]


def is_numeric(value: Any) -> bool:
    """Whether it is a number, or a rectangular array of numbers."""
    return _shape(value) is not None


def _shape(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, list):
        fits = type(value) is float or (type(value) is int and abs(value) < 1e300)
        return () if fits and value == value else None
    shapes = set(map(_shape, value))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None or len(inner) > 8 else (len(value), *inner)


def _choices(name: str, allowed: list[str]) -> str:
    close = difflib.get_close_matches(name.lower(), allowed, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Choose from {', '.join(allowed[:30])}."
