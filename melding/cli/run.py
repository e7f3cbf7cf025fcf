"""``melding run``: check everything, meld under each pooling, then write the results."""

import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

import xarray as xr

from melding.cli.assessments import Assessments, assess, plan_assessments
from melding.cli.folder import all_or_nothing, check_free
from melding.cli.poolings import parse_poolings
from melding.cli.specification import Specification
from melding.cli.submodels import prepare
from melding.diagnosis import diagnose, disagreement
from melding.errors import UnreliableResult
from melding.meld import Meld
from melding.plan import Plan
from melding.pooling import PoolingRule
from melding.results import summary

type Fits = Mapping[str, xr.DataTree]
type Poolings = Mapping[str, PoolingRule]


def run(spec: Specification, output: Path | None, check: bool, keep: bool, quiet: bool) -> None:
    root, bar = spec.root, sys.stderr.isatty() and not quiet
    folder = Path(os.path.abspath(output or spec.output))
    builders = [prepare(table) for table in root["submodels"].table().values()]
    poolings = parse_poolings(root["poolings"])
    check_free(folder)
    with chdir(spec.folder):
        submodels = [build() for build in builders]
        with root["submodels"].blamed():
            structure = Meld(submodels).structure
        plans = []
        for label, rule in poolings.items():
            with (root["poolings"][label] if root["poolings"] else root["poolings"]).blamed():
                plans.append(Plan.make(structure, rule))
        meld = Meld(submodels, plans[0].rule)
        work = plan_assessments(spec, meld)
        if check:
            print(*plans, f"No mistakes found. Results would go to {folder}.", sep="\n\n")
            return
        seed = secrets.randbelow(2**31) if spec.seed is None else spec.seed
        fits, refusals = _sample(spec, meld, poolings, seed, bar)
        if refusals and not (keep and fits):
            hint = " Add --keep-refused for a report on what went wrong." * bool(fits)
            raise UnreliableResult("\n".join([*refusals.values(), f"Nothing was written.{hint}"]))
        done = assess(work, seed, bar)
        unsampled = [text for label, text in refusals.items() if label not in fits]
        _write(spec, folder, meld, poolings, fits, done, [*unsampled, *done.failures.values()])
    _tell(fits, done, quiet)
    failures = [*refusals.values(), *(text for name, text in done.failures.items() if root[name])]
    if failures:
        raise UnreliableResult("\n".join([*failures, f"The rest is in {folder}."]))
    if not quiet:
        print(f"\nSeed {seed}. Results are in {folder}: start with report.html.")


def _sample(
    spec: Specification, meld: Meld, poolings: Poolings, seed: int, bar: bool
) -> tuple[Fits, dict[str, str]]:
    """One refusal does not stop the other poolings. The Meld remembers its stage-one fits."""
    fits: dict[str, xr.DataTree] = {}
    refusals = {}
    for label, rule in poolings.items():
        try:
            with spec.root.blamed():
                fits |= meld.compare(
                    {label: rule}, spec.draws, chains=spec.chains, random_seed=seed, progressbar=bar
                )
        except UnreliableResult as error:
            refusals[label] = str(error)
            if error.fit is not None:
                fits[label] = error.fit
    return fits, refusals


def _write(
    spec: Specification,
    folder: Path,
    meld: Meld,
    poolings: Poolings,
    fits: Fits,
    done: Assessments,
    notes: list[str],
) -> None:
    import matplotlib

    matplotlib.use("agg")
    from melding.cli.outputs import write_fits, write_table
    from melding.report import to_html

    page = to_html(fits, meld, poolings=poolings, title=spec.title, notes=notes, **done.found)
    with all_or_nothing(folder) as staging:
        write_fits(staging, fits)
        for name, table in done.tables().items():
            write_table(staging / f"{name}.csv", table.reset_index())
        (staging / "report.html").write_text(page, encoding="utf-8")


def _tell(fits: Fits, done: Assessments, quiet: bool) -> None:
    for label, fit in fits.items():
        diagnosis = diagnose(fit)
        if diagnosis.verdict == "caution":
            print(f"\n{label}: {diagnosis}", file=sys.stderr)
        if diagnosis.verdict != "refused" and not quiet:
            shared = [str(name) for name in fit["posterior"].data_vars if "::" not in str(name)]
            table = summary(fit, shared).to_string(float_format="{:.4g}".format, max_rows=30)
            print(f"\n{label} ({diagnosis.verdict})\n{table}")
    if "conflict" in done.failures:
        print(f"\n{done.failures['conflict']}", file=sys.stderr)
    if "conflict" in done.found and (warning := disagreement(done.found["conflict"])):
        print(f"\n{warning}", file=sys.stderr)
