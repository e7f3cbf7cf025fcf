"""The published examples on their real data, and the independent answers for them."""

import pandas as pd

from melding import Meld, pooling, split
from submodels import bowhead, flu, hiv, owls


def _icu_flu(data):
    return [flu.icu(pd.read_csv(data / "icu_flu/weekly.csv")), flu.severity()]


def _hiv(data):
    table = pd.read_csv(data / "hiv/studies.csv")
    return [hiv.studies(table), hiv.serotype(table)]


def _bowhead(data):
    return [bowhead.dynamics(pd.read_csv(data / "bowhead/catches.csv")), bowhead.census()]


def _owl_tables(data):
    return [pd.read_csv(data / f"owls/{name}.csv") for name in ("yearly", "m_array")]


def _owls(data, latent_counts=False):
    return owls.chain(*_owl_tables(data), latent_counts=latent_counts)


def _hiv_split(data):
    return split(hiv.joint_model(pd.read_csv(data / "hiv/studies.csv")), at=["p12"])


def _owls_split(data):
    at = ["survival_intercept", "survival_adult", "fecundity"]
    return split(owls.joint_model(*_owl_tables(data)), at)


EXAMPLES = {
    "icu_flu": ("icu_flu", _icu_flu),
    "toy": ("toy_flu", lambda _: flu.toy()),
    "toy_stratified": ("toy_flu", lambda _: flu.toy(stratified=True)),
    "hiv": ("hiv", _hiv),
    "bowhead": ("bowhead", _bowhead),
    "owls": ("owls", _owls),
    "owls_latent": ("owls", lambda data: _owls(data, latent_counts=True)),
    "hiv_split": ("hiv", _hiv_split),
    "owls_split": ("owls", _owls_split),
}


def meld_of(example, shared):
    made = EXAMPLES[example][1](shared / "data")
    return made if isinstance(made, Meld) else Meld(made)


def answers(example, shared):
    table = pd.read_csv(shared / "reference" / f"{EXAMPLES[example][0]}.csv")
    # That dictator gives the unsplit model.
    return table.replace({"dictatorial:studies": "joint"}) if example == "hiv_split" else table


def rules(table):
    named = {"product": pooling.ProductOfExperts(), "linear": pooling.Linear()}
    return {
        name: pooling.Dictatorial(name.split(":")[1])
        if ":" in name
        else named.get(name, pooling.Logarithmic())
        for name in table["pooling"].unique()
    }


def truth(table, rule, fit):
    """The reference's means and sds, under the fit's labels."""
    full = {name.split("::")[-1]: name for name in fit.posterior.data_vars}
    rows = table[table["pooling"] == rule]
    labels = [label.replace(base := label.split("[")[0], full[base]) for label in rows["variable"]]
    return dict(zip(labels, zip(rows["mean"], rows["sd"], strict=True), strict=True))
