"""Melds and their fits as HTML."""

from melding.report.page import meld_html, to_html

__all__ = ["meld_html", "to_html"]
