"""Read draws that other software wrote."""

from .read import read_draws
from .tables import table_to_draws

__all__ = ["read_draws", "table_to_draws"]
