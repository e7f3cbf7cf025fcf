"""Checks of single arguments."""

import numbers

from melding import SpecificationError


def require_positive(**arguments: float) -> None:
    for name, value in arguments.items():
        if not (isinstance(value, numbers.Real) and 0 < float(value) < float("inf")):
            raise SpecificationError(f"{name} must be a positive number, not {value!r}.")


def require_whole(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not (isinstance(value, numbers.Integral) and value >= least):
            raise SpecificationError(
                f"{name} must be a whole number, {least} or more, not {value!r}."
            )
