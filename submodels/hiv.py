"""HIV screening in prenatal clinics: twelve studies that inform nine probabilities.

The model is that of Ades and Cliffe (2002), with the priors of Manderson and Goudie (2022),
doi:10.1007/s11222-022-10086-2. ``table`` gives ``y`` of ``n`` for each ``study``, 1 to 12.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from scipy.special import betaln

import melding

from ._tables import check_at_most, read_counts

STUDIES = range(1, 13)

_ALPHA = np.array([1.0, 1, 1, 1, 1, 1, 1, 1, 3])
_BETA = np.array([2.0, 9, 9, 9, 9, 1, 1, 1, 1])
_IS_SECOND = np.eye(9)[1]
# P(rho[1] + rho[2] < 1) = 1 - E(rho[1]^9) before the restriction.
_ALLOWED_MASS = 54 / 55


def studies(table: pd.DataFrame) -> melding.Submodel:
    """The sub-model ``"studies"``, which shares ``p12``. See `studies_model`."""
    model = studies_model(table)
    return melding.Submodel.from_pymc("studies", model, shared=["p12"], support={"p12": (0, 1)})


def serotype(table: pd.DataFrame) -> melding.Submodel:
    """The sub-model ``"serotype"``, which shares ``p12``. See `serotype_model`."""
    return melding.Submodel.from_pymc("serotype", serotype_model(table), shared=["p12"])


def studies_model(table: pd.DataFrame) -> pm.Model:
    """Studies 1 to 11. ``p12``, the probability in study 12, is a function of ``rho``.

    ``rho``, labelled 1 to 9, has independent Beta priors restricted to rho[1] + rho[2] < 1.
    """
    counts = _read(table).iloc[:-1]
    with pm.Model(coords={"parameter": range(1, 10), "study": STUDIES[:-1]}) as model:
        rho = pm.CustomDist(
            "rho",
            _ALPHA,
            _BETA,
            logp=_log_prior,
            random=_draw_prior,
            support_point=lambda rv, size, alpha, beta: alpha / (alpha + beta),
            signature="(k),(k)->(k)",
            default_transform=_RestrictedLogit(),
            dims="parameter",
        )
        *chances, p12 = _study_chances(rho)
        pm.Deterministic("p12", p12)
        n, y = counts["n"].to_numpy(), counts["y"].to_numpy()
        pm.Binomial("y", n, pt.stack(chances), observed=y, dims="study")
    return model


def serotype_model(table: pd.DataFrame) -> pm.Model:
    """Study 12 alone, with a uniform prior on ``p12``."""
    with pm.Model() as model:
        _add_serotype(table, pm.Beta("p12", 1, 1))
    return model


def joint_model(table: pd.DataFrame) -> pm.Model:
    """All twelve studies. It equals the meld in which ``studies`` dictates the prior."""
    with studies_model(table) as model:
        _add_serotype(table, model["p12"])
    return model


def simulate(seed: int | np.random.Generator | None = None) -> pd.DataFrame:
    """Simulate a table in which, as in life, ``p12`` lies in the tail of its prior."""
    rho = np.array([0.1, 0.01, 0.015, 0.012, 0.0005, 0.6, 0.6, 0.4, 0.12])
    n = np.array([100_000, 900, 15_000, 500, 130_000, 100_000, 60, 20, 250, 15, 120, 30])
    y = np.random.default_rng(seed).binomial(n, _study_chances(rho))
    return pd.DataFrame({"study": STUDIES, "y": y, "n": n})


def _study_chances(rho: Any) -> list:
    """Each study's probability. The letters are those of Ades and Cliffe."""
    a, b, c, d, e, f, g, h, w = (rho[index] for index in range(9))
    african, injecting, other = c * a, d * b, e * (1 - a - b)
    infected = african + injecting + other
    diagnosed = f * african + g * injecting + h * other
    return [
        a,
        b,
        c,
        d,
        (injecting + other) / (1 - a),
        infected,
        f * african / diagnosed,
        g * injecting / (g * injecting + h * other),
        diagnosed / infected,
        g,
        w,
        (injecting + w * other) / (injecting + other),
    ]


def _add_serotype(table: pd.DataFrame, p12: TensorVariable) -> None:
    y, n = _read(table).iloc[-1]
    pm.Binomial("y12", n, p12, observed=y)


def _log_prior(rho: TensorVariable, alpha: TensorVariable, beta: TensorVariable) -> TensorVariable:
    constant = -betaln(_ALPHA, _BETA).sum() - np.log(_ALLOWED_MASS)
    terms = (alpha - 1) * pt.log(rho) + (beta - 1) * pt.log1p(-rho)
    allowed = (rho > 0) & (rho + rho[..., :1] * _IS_SECOND < 1)
    return constant + pt.switch(allowed, terms, -np.inf).sum(axis=-1)


def _draw_prior(
    alpha: np.ndarray, beta: np.ndarray, rng: np.random.Generator, size: Any = None
) -> np.ndarray:
    rho = np.ones((*(alpha.shape[:-1] if size is None else size), _ALPHA.size))
    while (redraw := rho[..., 0] + rho[..., 1] >= 1).any():
        rho[redraw] = rng.beta(_ALPHA, _BETA, rho[redraw].shape)
    return rho


class _RestrictedLogit(Transform):
    """Logits, with rho[2] as a share of 1 - rho[1], so that NUTS never meets the restriction."""

    name = "logit"
    ndim_supp = 1

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return pt.log(value / (1 - value[..., :1] * _IS_SECOND - value))

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        shares = pt.sigmoid(value)
        return shares * (1 - shares[..., :1] * _IS_SECOND)

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return pt.sum(value - (2 + np.eye(9)[0]) * pt.softplus(value), axis=-1)


def _read(table: pd.DataFrame) -> pd.DataFrame:
    counts = read_counts(table, "The HIV table", {"study": STUDIES}, ["y", "n"])
    check_at_most(counts, "The HIV table", "y", "n")
    return counts
