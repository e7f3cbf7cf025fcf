"""Whether to believe a fit, in plain words, from what the fit itself stores."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import xarray as xr

from melding import convergence
from melding.errors import SpecificationError
from melding.files import read_draws
from melding.results import summary
from melding.sources.melded import check_format
from melding.staged.checks import EDGE_MASS, UNCOVERED

type Level = Literal["sound", "caution", "refused"]

# Each is a margin inside the limit at which a run is refused.
GOOD_ESS = 400
GOOD_R_HAT = 1.02
GOOD_DIVERGENT = 0.01
GOOD_K_HAT = 0.5
GOOD_OVERLAP = 0.03
MOST_CHECKED = 200  # elements of the sub-models' own parameters

_HEADLINES = {
    "sound": "Sound: no check found a problem with the computation.",
    "caution": "Use with caution: the run was accepted, but see the points marked below.",
    "refused": "Refused: do not use these draws.",
}
_ROLES = {
    "supplier": "Its draws are the proposals of stage two.",
    "message": "A density estimated from its draws stands in for it.",
    "evaluated": "Stage two evaluates the model itself, so its own fit only gave starting points.",
}
_MORE_DRAWS = "Give more draws of it, or give the model itself so that it can be refitted."
_REPARAMETERISE = "Reparameterise the model or tighten its priors, and fit it again."


@dataclass(frozen=True)
class Finding:
    """One observation about one stage. ``advice`` is empty where nothing need be done."""

    stage: str
    text: str
    advice: str = ""
    level: Level = "sound"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> Level:
        levels = {finding.level for finding in self.findings}
        return "refused" if "refused" in levels else "caution" if "caution" in levels else "sound"

    @property
    def headline(self) -> str:
        return _HEADLINES[self.verdict]

    @property
    def stages(self) -> dict[str, list[Finding]]:
        grouped: dict[str, list[Finding]] = {}
        for finding in self.findings:
            grouped.setdefault(finding.stage, []).append(finding)
        return grouped

    def __repr__(self) -> str:
        lines = [self.headline]
        for stage, findings in self.stages.items():
            lines += ["", stage]
            for finding in findings:
                words = finding.text + (f" Next: {finding.advice}" if finding.advice else "")
                mark = "    " if finding.level == "sound" else "  ! "
                lines += textwrap.wrap(words, 96, initial_indent=mark, subsequent_indent="    ")
        return "\n".join(lines)


def diagnose(fit: xr.DataTree | str | os.PathLike[str]) -> Diagnosis:
    """A verdict on each stage of a melded fit, or of a saved one, and what to do next.

    It judges the computation. Whether the sources agree is a question for ``Meld.conflict``.
    """
    if isinstance(fit, str | os.PathLike):
        fit = read_draws(fit)
    if not isinstance(fit, xr.DataTree) or "melding_format" not in fit.attrs:
        raise SpecificationError(
            "diagnose takes one fit made by a Meld, or the path of a saved one. After a refusal, "
            "the fit is error.fit, unless that is None because nothing was sampled."
        )
    check_format(fit)
    findings = [
        Finding("Why it was refused", reason, level="refused")
        for reason in fit.attrs.get("refused", "").splitlines()
    ]
    for name, row in _rows(fit, "stages"):
        findings += _stage_two(row) if row["role"] == "meld" else _stage_one(name, row)
    for name, row in _rows(fit, "densities"):
        if row["method"] != "exact":
            findings += _density(name, row)
    findings += [
        Finding("Repairs made on the way", f"{repair[0].upper()}{repair[1:]}.")
        for repair in dict.fromkeys(fit.attrs.get("repairs", "").splitlines())
    ]
    return Diagnosis((*findings, *_overall(fit)))


def disagreement(conflict: pd.DataFrame) -> str:
    """The table of ``Meld.conflict`` in words, or nothing if no sub-model is flagged."""
    flagged = conflict[conflict["flagged"]]
    if flagged.empty:
        return ""
    names = ", ".join(map(repr, flagged.index))
    quantities = ", ".join(map(repr, flagged["quantity"].unique()))
    return (
        f"The sources conflict over {quantities}. Flagged: {names}. The meld is then a compromise "
        "that none of them may support. Check that they measure the same thing on the same scale."
    )


def _rows(fit: xr.DataTree, group: str) -> Iterator[tuple[Any, pd.Series]]:
    if group in fit.children:
        yield from fit[group].to_dataset().to_dataframe().iterrows()


def _caution(stage: str, text: str, advice: str) -> Finding:
    return Finding(stage, text, advice, "caution")


def _chains(stage: str, row: pd.Series) -> Iterator[Finding]:
    if row["r_hat"] > GOOD_R_HAT:
        text = f"The chains disagree (R-hat {row['r_hat']:.2f})."
        yield _caution(stage, text, "Run them longer, or reparameterise the model.")
    if row["divergent"] > GOOD_DIVERGENT:
        text = f"{row['divergent']:.1%} of transitions diverged, which can bias the draws."
        yield _caution(stage, text, _REPARAMETERISE)


def _mixing(row: pd.Series) -> str:
    divergent = f"{row['divergent']:.2%} divergent" if row["divergent"] else "no divergences seen"
    return f"worth {row['ess']:,.0f} independent ones (R-hat {row['r_hat']:.3f}, {divergent})"


def _stage_one(name: str, row: pd.Series) -> Iterator[Finding]:
    stage, role = f"Stage one: {name} ({row['role']})", row["role"]
    if role == "evaluated":
        yield Finding(stage, _ROLES[role])
        return
    yield Finding(stage, f"{row['draws']:,} draws, {_mixing(row)}. {_ROLES.get(role, '')}".strip())
    yield from _chains(stage, row)
    if pd.notna(row["overlap"]):
        text = (
            f"The meld uses {row['distinct']:,.0f} distinct draws of it. Their overlap with the "
            f"meld is {row['overlap']:.1%} (k-hat {row['k_hat']:.2f})."
        )
        if row["k_hat"] > GOOD_K_HAT or row["edge_mass"] > EDGE_MASS:
            text += " The meld reaches their edge, so its tails may be cut short."
            yield _caution(stage, text, _MORE_DRAWS)
        elif row["overlap"] < GOOD_OVERLAP and row["overlap"] * row["ess"] < GOOD_ESS:
            yield _caution(stage, f"{text} Few of them lie where the meld does.", _MORE_DRAWS)
        else:
            yield Finding(stage, text)
    if row["attachment"] > 0:
        text = (
            f"Its other parameters are approximate: they come from {row['distinct']:,.0f} distinct "
            f"nearby draws, and were within {row['attachment']:.2f} sd on held-out draws."
        )
        # The held-out check is itself noisy, by an amount that falls with the draws behind it.
        if row["attachment"] > 0.1 + 6 / row["distinct"] ** 0.5:
            yield _caution(stage, text, f"Rely on the shared quantities only. {_MORE_DRAWS}")
        else:
            yield Finding(stage, text)


def _stage_two(row: pd.Series) -> Iterator[Finding]:
    yield Finding("Stage two", f"By themselves, its draws are {_mixing(row)}.")
    yield from _chains("Stage two", row)


def _density(name: str, row: pd.Series) -> Iterator[Finding]:
    stage = "Estimated densities"
    basis = f"from {row['draws']:,} draws" if row["draws"] else "from an earlier meld"
    text = f"{name[0].upper()}{name[1:]}: {row['method']}, {basis}."
    if row["uncovered"] > 4 * UNCOVERED:
        text += f" {row['uncovered']:.1%} of the meld lies beyond them, where it is extrapolated."
        yield _caution(stage, text, _mend(name))
    else:
        yield Finding(stage, text)


def _mend(origin: str) -> str:
    if origin.startswith("the prior"):
        return "State that prior as a distribution, or give more draws of it."
    if origin.startswith("the posterior"):
        return _MORE_DRAWS
    return "Ask for more draws, or reparameterise the sub-models that share it."


def _precision(fit: xr.DataTree, stage: str, shared: list[str]) -> Iterator[Finding]:
    table = summary(fit, shared)
    ess = table["ess"][table["mcse_mean"] != 0].fillna(0)  # A plugged-in value has no error.
    if ess.empty:
        return
    worst = str(ess.idxmin())
    text = (
        f"The least precise shared quantity, {worst!r}, has {ess.min():,.0f} effective draws: the "
        f"Monte Carlo error of its mean is {ess.min() ** -0.5:.3f} sd."
    )
    shares = _error_shares(fit, worst)
    if len(shares):
        estimated = shares[shares.index.isin(_estimated(fit))].sum()
        text += (
            f" Estimated densities cause {estimated:.0%} of the error variance. The largest "
            f"single share, {shares.max():.0%}, comes from {shares.idxmax()}."
        )
    if ess.min() < GOOD_ESS:
        yield _caution(stage, text, _mend(str(shares.idxmax()) if len(shares) else ""))
    else:
        yield Finding(stage, text)


def _overall(fit: xr.DataTree) -> Iterator[Finding]:
    stage = "All stages together"
    sizes = {str(name): data[0, 0].size for name, data in fit["posterior"].data_vars.items()}
    yield from _precision(fit, stage, [name for name in sizes if "::" not in name])
    numeric = [name for name in sizes if fit["posterior"][name].dtype.kind in "fiub"]
    scalars = [name for name in numeric if "::" in name and sizes[name] == 1][:MOST_CHECKED]
    if scalars and (own := summary(fit, scalars)["ess"]).min() < convergence.LEAST_ESS:
        text = f"{own.idxmin()!r} has only {own.min():,.0f} effective draws."
        yield _caution(stage, text, "Fit its sub-model for longer before you quote it.")
    if reason := fit.attrs.get("approximate"):
        exact = "Quote the meld." if "shortcut" in fit.attrs else "Refit that sub-model by MCMC."
        yield _caution(stage, f"The result is approximate ({reason}).", exact)


def _error_shares(fit: xr.DataTree, column: str) -> pd.Series:
    if "error_shares" not in fit.children:
        return pd.Series()
    return fit["error_shares"].to_dataset()["share"].to_pandas().get(column, pd.Series())


def _estimated(fit: xr.DataTree) -> list[str]:
    return [name for name, row in _rows(fit, "densities") if row["method"] != "exact"]
