"""Find the chains and draws in a wide or long table."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import SpecificationError
from .assemble import assemble
from .cells import Table, clean

_CHAIN = (".chain", "chain__", "chain", "chains", "chain_id", "chain id")
_DRAW = (".iteration", "iter__", ".draw", "draw__", "iteration", "iter", "draw")
_WARMUP = (".warmup", "warmup__", "warmup", "is_warmup", "tune", "tuning")
_VARIABLE = (".variable", "variable", "parameter", "parameters", "param", "name", "key", "term")
_VALUE = (".value", "value")
_ROW_NUMBER = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.\d+|X(\.\d+)?|(?i:index|row|sample)|#")
_SUMMARY = {"mean", "median", "sd", "std", "stddev", "rhat", "r_hat", "ess_bulk", "n_eff"}
# ArviZ's to_dataframe: ('posterior', 'theta[0]', 'Choate'), or without the group.
_ARVIZ_COLUMN = re.compile(r"\('(\w+)', '([^']+)'.*\)|\('([^']+\])', .*\)")


def table_to_draws(frame: pd.DataFrame) -> xr.DataTree:
    """Turn a wide or long DataFrame into the tree that `read_draws` gives for the same table.

    Named levels of the index, such as chain and draw, count as columns. ``frame`` is unchanged.
    """
    if not isinstance(frame, pd.DataFrame) or frame.empty:
        raise SpecificationError(
            "The table holds no draws. Give a pandas DataFrame with a row for each draw."
        )
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    series = [(name, frame.index.get_level_values(name)) for name in levels] + list(frame.items())
    table = Table.allocate("The table", [clean(str(name)) for name, _ in series], [len(frame)])
    for column, (_, cells) in enumerate(series):
        if cells.dtype.kind in "biuf":
            values = table.values[:, column] = cells.to_numpy(float, na_value=np.nan)
            table.is_integer[:, column] = (cells.dtype.kind != "f") & (np.abs(values) < 1e15)
        else:
            text = ["" if cell is pd.NaT else str(cell) for cell in cells]
            table.fill(0, column, text, lambda row: f"The table, row {row + 1}")
    return arrange(table)


def arrange(table: Table) -> xr.DataTree:
    """Sort rows into chains and draws, and build the tree. This uses the table up."""
    columns = _named_columns(table)
    _refuse_summary(table, columns)
    chain_columns = _take_counters(table, columns, _CHAIN)
    draw_columns = _take_counters(table, columns, _DRAW)
    rows = _rows_of_draws(table, columns)
    chain = table.file_of_row[rows]
    if chain_columns:
        within_file = np.unique(table.values[rows, chain_columns[0]], return_inverse=True)[1]
        chain = chain * (within_file.max(initial=0) + 1) + within_file
    draw = table.values[rows, draw_columns[0]] if draw_columns else None

    variable, value = _find(columns, _VARIABLE), _find(columns, _VALUE)
    if variable and value and not np.isfinite(_numbers(table, columns[variable[0]])).any():
        table, chain, draw = _widen(table, rows, chain, draw, columns, variable[0], value[0])
        rows, columns = np.arange(len(chain)), {name: j for j, name in enumerate(table.names)}
    elif draw is not None and not chain_columns:
        chain = _split_at_restarts(chain, draw)

    if "log_weight" in columns and "lp__" not in columns:
        raise SpecificationError(
            f"{table.source}: 'log_weight' could be a parameter or the draws' weights. "
            "Call it '.log_weight' if it weights the draws, and something else if not."
        )
    attrs = {}
    if text := [name for name, column in columns.items() if column in table.labels]:
        attrs["ignored_columns"] = ", ".join(text)
    numeric = {name: column for name, column in columns.items() if column not in table.labels}
    return assemble(table, rows[draw_grid(table.source, chain, draw)], numeric, attrs=attrs)


def _numbers(table: Table, column: int) -> np.ndarray:
    return np.empty(0) if column in table.labels else table.values[:, column]


def _find(columns: Mapping[str, int], spellings: tuple[str, ...]) -> list[str]:
    return [name for spelling in spellings for name in columns if name.lower() == spelling]


def _named_columns(table: Table) -> dict[str, int]:
    """Leave out row numbers and empty margins."""
    columns = {}
    for column, name in enumerate(table.names):
        values = _numbers(table, column)
        if not name:
            if np.any(values[np.isfinite(values)] % 1):
                raise SpecificationError(
                    f"{table.source}: column {column + 1} holds numbers but has no name. "
                    "Name it or remove it."
                )
        elif match := _ARVIZ_COLUMN.fullmatch(name):
            if match[3] or match[1] == "posterior":
                columns[match[3] or match[2]] = column
            elif match[1] == "sample_stats":
                columns[f"{match[2]}__"] = column
        elif not (_ROW_NUMBER.fullmatch(name) and _counts_rows(table, values)):
            columns[name] = column
    return columns


def _counts_rows(table: Table, values: np.ndarray) -> bool:
    if not values.size or np.isnan(values).all():
        return True
    rises = (values[1:] > values[:-1]) | (np.diff(table.file_of_row) > 0)
    return bool(np.array_equal(values, np.round(values)) and rises.all())


def _refuse_summary(table: Table, columns: Mapping[str, int]) -> None:
    found = [name for name in columns if name.lower() in _SUMMARY]
    # Parameters may be called mean and sd, but then no column gives each row a name.
    if len(found) > 1 and any(len(names) == len(table.values) for names in table.labels.values()):
        raise SpecificationError(
            f"{table.source}: this is a summary ({', '.join(found)}), not draws. Export the draws "
            "themselves, or give the estimate and its interval to Submodel.from_summary."
        )


def _take_counters(table: Table, columns: dict[str, int], spellings: tuple[str, ...]) -> list[int]:
    """Remove the columns that number chains or draws, and return them, best first."""
    names = _find(columns, spellings)
    counters = []
    # Beside .chain or chain__, a plain name belongs to the model.
    for name in [name for name in names if name.strip("._") != name] or names:
        values = table.values[:, columns[name]]
        if np.isnan(values).all():
            del columns[name]
        elif not np.isfinite(values).all():
            raise SpecificationError(
                f"{table.source}: {name!r} is missing in row {np.argmin(np.isfinite(values)) + 1} "
                "of the draws. Fill it in on every row."
            )
        elif not np.any(values % 1):
            counters.append(columns.pop(name))
    return counters


def _rows_of_draws(table: Table, columns: dict[str, int]) -> np.ndarray:
    keep = np.ones(len(table.values), bool)
    for name in _find(columns, _WARMUP):
        flags = _numbers(table, columns[name])
        if flags.size and np.isin(flags, (0, 1)).all():
            keep &= table.values[:, columns.pop(name)] == 0
    if "stepsize__" in columns:
        # Stan tries a new step size at each warm-up iteration, then keeps one for the chain.
        step_sizes = table.values[:, columns["stepsize__"]]
        _, which, counts = np.unique(step_sizes, return_inverse=True, return_counts=True)
        keep &= 10 * counts[which] > counts.max()
    if {"lp__", "log_p__", "log_g__"} <= columns.keys():
        # ADVI writes its approximation's mean as a row with zeros here.
        is_mean = ~table.values[:, [columns["log_p__"], columns["log_g__"]]].any(axis=1)
        if not is_mean.all():
            keep &= ~is_mean
    return np.flatnonzero(keep)


def _split_at_restarts(chain: np.ndarray, draw: np.ndarray) -> np.ndarray:
    """Stacked chains show where they end if each counts the same iterations."""
    starts = np.flatnonzero(draw == draw[:1])
    if len(starts) > 1 and len(draw) % len(starts) == 0:
        grid = draw.reshape(len(starts), -1)
        if grid.shape[1] > 1 and (grid == grid[0]).all() and (np.diff(grid[0]) > 0).all():
            return np.repeat(np.arange(len(grid)), grid.shape[1])
    return chain


def _widen(
    table: Table,
    rows: np.ndarray,
    chain: np.ndarray,
    draw: np.ndarray | None,
    columns: Mapping[str, int],
    variable: str,
    value: str,
) -> tuple[Table, np.ndarray, np.ndarray]:
    """Give each variable of a long table a column. Returns its rows' chains and draws too."""
    codes = table.values[rows, columns[variable]]
    if np.isnan(codes).any() or not rows.size or columns[value] in table.labels:
        raise SpecificationError(
            f"{table.source}: a long table needs a name under {variable!r} and a number under "
            f"{value!r} on every row. Fill them in."
        )
    codes = codes.astype(int)
    names = list(table.labels[columns[variable]])
    if draw is None:
        draw = pd.Series(codes).groupby([chain, codes]).cumcount().to_numpy()
    draws, rank = np.unique(draw, return_inverse=True)
    keys, first, row = np.unique(chain * len(draws) + rank, return_index=True, return_inverse=True)
    cells, counts = np.unique(row * len(names) + codes, return_counts=True)
    if counts.max() > 1:
        raise SpecificationError(
            f"{table.source}: {names[cells[counts.argmax()] % len(names)]!r} has several values "
            "for one draw. Add a chain column, and put indices in the name, as in theta[1]."
        )
    if len(cells) < len(keys) * len(names):
        sizes = np.bincount(codes, minlength=len(names))
        raise SpecificationError(
            f"{table.source}: {names[sizes.argmin()]!r} has a value in only {sizes.min()} of "
            f"{len(keys)} draws. Check its spelling, and that the file is complete."
        )
    carried = [name for name in columns if name.endswith("__") or "log_weight" in name.lower()]
    wide = Table.allocate(table.source, names + carried, [len(keys)])
    wide.file_of_row = table.file_of_row[rows[first]]
    for new, old in ((wide.values, table.values), (wide.is_integer, table.is_integer)):
        new[row, codes] = old[rows, columns[value]]
        new[:, len(names) :] = old[np.ix_(rows[first], [columns[name] for name in carried])]
    return wide, chain[first], draw[first]


def draw_grid(source: str, chain: np.ndarray, draw: np.ndarray | None) -> np.ndarray:
    """Row numbers shaped (chain, draw)."""
    lengths = np.unique(chain, return_counts=True)[1]
    if not lengths.size:
        raise SpecificationError(f"{source}: every row is warm-up. Run the sampler for longer.")
    if chain.size == 1:
        raise SpecificationError(
            f"{source}: one row is a point estimate, such as an optimiser's output, not a sample. "
            "Give draws from a sampler."
        )
    order = np.argsort(chain, stable=True) if draw is None else np.lexsort((draw, chain))
    if draw is not None:
        repeats = (np.diff(chain[order]) == 0) & (np.diff(draw[order]) == 0)
        if repeats.any():
            raise SpecificationError(
                f"{source}: draw {draw[order][repeats.argmax()]:.0f} appears more than once in a "
                "chain. Keep one row for each draw, with a chain column and a column for each "
                "element, as in theta[1]."
            )
    if lengths.min() < lengths.max():
        raise SpecificationError(
            f"{source}: the chains differ in length ({', '.join(map(str, lengths[:8]))} draws), "
            "as when a run or an export stops early. Leave out the short chains, or cut all to "
            f"{lengths.min()} draws."
        )
    return order.reshape(len(lengths), -1)
