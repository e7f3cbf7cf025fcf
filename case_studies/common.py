"""The options, table and plot that the case studies have in common."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import xarray as xr

import melding
from melding import pooling


def start(description: str, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="real data, in place of simulated data")
    parser.add_argument("--output", type=Path, default=Path("results", name))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    options.label = f"Data from {options.data.name}" if options.data else "SIMULATED data"
    options.output.mkdir(parents=True, exist_ok=True)
    print(options.label)
    return options


def read_table(path: Path, name: str) -> pd.DataFrame:
    """``path`` is the table itself, or the folder that holds it under ``name``."""
    path = path / name if path.is_dir() else path
    try:
        return pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig").dropna(how="all")
    except (ValueError, pd.errors.ParserError) as error:
        raise melding.SpecificationError(
            f"Cannot read {path} as a table: {error}. Save it as UTF-8 CSV with its header first."
        ) from error


def five_poolings(first: str, second: str) -> dict[str, pooling.PoolingRule]:
    return {
        "product of experts": pooling.ProductOfExperts(),
        "logarithmic": pooling.Logarithmic(),
        "linear": pooling.Linear(),
        f"{first} only": pooling.Dictatorial(first),
        f"{second} only": pooling.Dictatorial(second),
    }


def report(fits: dict[str, xr.DataTree], names: list[str], options: argparse.Namespace) -> None:
    """Print the table, and save it with the fits and a forest plot."""
    table = melding.summary(fits, names)
    print(f"\n{options.label}\n{table.to_string(float_format=lambda value: f'{value:.4g}')}")
    table.to_csv(options.output / "summary.csv")
    for label, fit in fits.items():
        fit.attrs["data"] = options.label
        fit.to_netcdf(options.output / f"{label.replace(' ', '_')}.nc")
    figure = melding.plots.forest(fits, names)
    figure.suptitle(options.label, parse_math=False)
    figure.savefig(options.output / "forest.png", dpi=110)
    print(f"\nSaved the fits, summary.csv and forest.png in {options.output}")


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (melding.SpecificationError, melding.UnreliableResult, OSError) as error:
        sys.exit(str(error))
