"""Figures as images that a page can hold within itself."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

# Text is left to the browser, which has fonts for every script.
_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "melding", "text.usetex": False}


def embedded(plot: Callable[..., Figure], *arguments: Any, **options: Any) -> str:
    """A data address of the plot, as SVG."""
    with plt.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, image = plot(*arguments, **options), io.BytesIO()
        try:
            figure.savefig(image, format="svg", metadata={"Date": None})
        finally:
            plt.close(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
