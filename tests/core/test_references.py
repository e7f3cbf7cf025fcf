"""The published examples against independent answers. studies/references.py runs more seeds."""

import numpy as np
import pandas as pd
import pytest

import melding
from melding import Meld, Submodel, UnreliableResult, pooling
from melding.pooling import Key
from submodels import flu
from tests import references
from tests.gaussian import assert_matches


def check(example, shared, meld):
    table = references.answers(example, shared)
    fits = meld.compare(references.rules(table), random_seed=1, progressbar=False)
    for rule, fit in fits.items():
        assert_matches(fit, references.truth(table, rule, fit))
    return fits


@pytest.mark.parametrize("example", ["toy", "toy_stratified", "hiv", "bowhead", "owls"])
def test_every_pooling_matches(example, shared):
    check(example, shared, references.meld_of(example, shared))


def test_icu_flu_from_models_and_from_files(shared, tmp_path):
    meld = references.meld_of("icu_flu", shared)
    fits = check("icu_flu", shared, meld)
    for fit in fits.values():
        assert melding.summary(fit, "admissions")["ess"].min() >= 2500
        assert fit.stages["divergent"].max() < 0.05

    marginals = pd.read_csv(shared / "reference/icu_flu_prior_marginals.csv").query("child <= 120")
    points = marginals[["child", "adult"]].to_numpy(float)
    with meld.stage_one(1, progressbar=False) as stage_one:
        region = fits["log"].posterior["admissions"].values.reshape(-1, 2)
        estimates = stage_one.marginals([Key(name, (0, 1)) for name in ("icu", "severity")], region)
    for key, estimate in estimates.items():
        expected = marginals[f"log_{key.submodel}"].to_numpy()
        assert estimate.log_density(points) == pytest.approx(expected, abs=0.1)

    rng, icu = np.random.default_rng(1), meld.submodels[0].source
    severity = flu.severity().source.sample(50_000, 4, rng).shared.reshape(4, -1, 2)
    files = {
        "icu": icu.sample(8000, 4, rng).shared.reshape(4, -1, 2),
        "icu_prior": icu.sample_prior([0, 1], 400_000, rng).shared[None],
        "severity": severity,
    }
    for name, values in files.items():
        columns = {f"admissions[{i + 1}]": values[..., i].ravel() for i in range(2)}
        chain = np.repeat(np.arange(len(values)), values.shape[1])
        pd.DataFrame({"chain": chain, **columns}).to_csv(tmp_path / f"{name}.csv", index=False)
    from_files = [
        Submodel.from_draws(
            name, ["admissions"], tmp_path / f"{name}.csv", tmp_path / prior, support=(0, None)
        )
        for name, prior in [("icu", "icu_prior.csv"), ("severity", "severity.csv")]
    ]
    table = references.answers("icu_flu", shared)
    for name, rule in references.rules(table).items():
        rows = table[(table["pooling"] == name) & table["variable"].str.startswith("admissions")]
        truth = {f"admissions[{i}]": pair for i, pair in enumerate(rows[["mean", "sd"]].values)}
        try:
            assert_matches(Meld(from_files, rule).sample(random_seed=1, progressbar=False), truth)
        except UnreliableResult:
            assert rule == pooling.Dictatorial("icu"), "only this one needs severity's far tail"
