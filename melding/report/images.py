"""Figures as images that a page can hold within itself."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

# Text is left to the browser, which has fonts for every script.
_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "melding", "text.usetex": False}


class Image(NamedTuple):
    address: str = ""
    failure: str = ""


def embedded(plot: Callable[..., Figure], *arguments: Any, **options: Any) -> Image:
    """The plot as SVG in a data address, or else the reason that it cannot be drawn."""
    already_open, image = set(plt.get_fignums()), io.BytesIO()
    with plt.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        try:
            plot(*arguments, **options).savefig(image, format="svg", metadata={"Date": None})
        except Exception as error:  # One plot must not cost the results of a long run.
            return Image(failure=f"{type(error).__name__}: {error}")
        finally:
            for number in set(plt.get_fignums()) - already_open:
                plt.close(number)
    return Image("data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())
