"""The two ways a meld can fail."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xarray import DataTree


class SpecificationError(ValueError):
    """Bad input. The message names the sub-model, the quantity, the cause and the mend."""


class UnreliableResult(RuntimeError):
    """A run that could not be made trustworthy. ``fit`` holds what was sampled, if anything."""

    def __init__(self, message: str, fit: DataTree | None = None) -> None:
        super().__init__(message)
        self.fit = fit
