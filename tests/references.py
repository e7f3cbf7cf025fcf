"""The published examples on their real data, and the independent answers for them."""

import pandas as pd

from melding import Meld, pooling
from submodels import bowhead, flu, hiv, owls


def _icu_flu(data):
    return [flu.icu(pd.read_csv(data / "icu_flu/weekly.csv")), flu.severity()]


def _hiv(data):
    table = pd.read_csv(data / "hiv/studies.csv")
    return [hiv.studies(table), hiv.serotype(table)]


def _bowhead(data):
    return [bowhead.dynamics(pd.read_csv(data / "bowhead/catches.csv")), bowhead.census()]


def _owls(data, latent_counts=False):
    tables = (pd.read_csv(data / f"owls/{name}.csv") for name in ("yearly", "m_array"))
    return owls.chain(*tables, latent_counts=latent_counts)


EXAMPLES = {
    "icu_flu": ("icu_flu", _icu_flu),
    "toy": ("toy_flu", lambda _: flu.toy()),
    "toy_stratified": ("toy_flu", lambda _: flu.toy(stratified=True)),
    "hiv": ("hiv", _hiv),
    "bowhead": ("bowhead", _bowhead),
    "owls": ("owls", _owls),
    "owls_latent": ("owls", lambda data: _owls(data, latent_counts=True)),
}


def meld_of(example, shared):
    return Meld(EXAMPLES[example][1](shared / "data"))


def answers(example, shared):
    return pd.read_csv(shared / "reference" / f"{EXAMPLES[example][0]}.csv")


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
