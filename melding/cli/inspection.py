"""``melding inspect``: what a fit's files hold."""

from collections.abc import Sequence

import xarray as xr

from melding import convergence
from melding.diagnosis import diagnose
from melding.errors import SpecificationError
from melding.files import read_draws
from melding.files.paths import Kind, describe, find_files
from melding.results import summary
from melding.sources.datasets import load_group

MOST_ELEMENTS = 8  # listed for one array


def inspect(files: Sequence[str], everything: bool) -> None:
    """The files are the chains of one fit if they can be, and otherwise a fit each."""
    try:
        fits = [(files, read_draws(files))]
    except SpecificationError as error:
        kinds = set(find_files(files).values())
        if len(files) == 1 or kinds <= {Kind.CODA_INDEX, Kind.CODA_CHAIN}:
            raise
        fits = [([file], read_draws(file)) for file in files]
        print(f"Shown one by one, since they are not one fit: {error}\n")
    print("\n\n".join(_description(own, fit, everything) for own, fit in fits))


def _description(files: Sequence[str], fit: xr.DataTree, everything: bool) -> str:
    found = find_files(files)
    posterior = load_group(files[0], fit, "posterior", "prior")[1]
    arrays = {str(name): data for name, data in posterior.items() if data.dtype.kind in "fiub"}
    lines = [
        f"{describe(list(found))} ({', '.join(dict.fromkeys(found.values()))})",
        f"Chains: {posterior.sizes['chain']}, of {posterior.sizes['draw']:,} draws each",
        f"Groups: {', '.join(fit.children)}",
        "Prior: stored with the fit"
        if {"prior", "pooled_prior"} & set(fit.children)
        else "Prior: not stored, so meld.toml must give prior or prior_draws",
    ]
    if posterior.attrs.get("method") == "variational":
        lines.append("The draws are variational, so a meld of them is approximate.")
    if "sample_stats" in fit.children:
        sampler = fit["sample_stats"].to_dataset()
        if "diverging" in sampler:
            lines.append(f"Divergent: {float(sampler['diverging'].mean()):.2%}")
        if "log_weight" in sampler:
            lines.append("The draws have weights, which a meld uses and this table does not.")
    shapes = [f"{name} {data.shape[2:]}" for name, data in arrays.items() if data.ndim > 2]
    if shapes:
        lines.append(f"Arrays: {', '.join(shapes)}. Positions below count from 0.")
    if any(data.size for data in arrays.values()):
        lines += ["", *_table(fit, posterior[list(arrays)], everything)]
    if "melding_format" in fit.attrs:
        lines += ["", f"A melded fit, under {fit.attrs.get('pooling')}.", str(diagnose(fit))]
    return "\n".join(lines)


def _table(fit: xr.DataTree, posterior: xr.Dataset, everything: bool) -> list[str]:
    errors = {"mcse_mean": fit["mcse_mean"]} if "mcse_mean" in fit.children else {}
    whole = summary(xr.DataTree.from_dict({"posterior": posterior, **errors}))
    variables = whole.index.str.replace(r"\[.*\]$", "", regex=True)
    table = whole if everything else whole.groupby(variables).head(MOST_ELEMENTS)
    formats = {"ess": "{:.0f}".format, "r_hat": "{:.3f}".format}
    lines = [table.to_string(float_format="{:.4g}".format, formatters=formats)]
    if len(table) < len(whole):
        lines.append(f"{len(whole) - len(table):,} more elements: add --all to list them.")
    faults = {
        "Not converged": whole["r_hat"] > convergence.MAX_R_HAT,
        "Not finite": ~(whole["mean"].abs() < float("inf")),
    }
    for fault, marked in faults.items():
        if marked.any():
            names = ", ".join(whole.index[marked][:10]) + ", ..." * int(marked.sum() > 10)
            lines.append(f"{fault}, so they cannot be shared: {names}")
    return lines
