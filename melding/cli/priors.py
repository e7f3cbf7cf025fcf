"""Priors written as in Stan, such as ``normal(0, 2)``. They are parsed, and never run."""

import ast
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from melding.cli.entries import Entry, is_numeric

MAX_LENGTH = 100_000
_EXAMPLE = 'a distribution such as "normal(0, 2)", or "flat"'
_FROM_R_OR_BUGS = {"dnorm", "dlnorm", "dt", "dlogis", "ddexp", "dweib", "dbin", "dmnorm"}
_FROM_R_OR_BUGS |= {"dgamma", "dbeta", "dunif", "dexp", "dpois", "dbinom"}

FAMILIES: dict[str, Callable[..., Any]] = {
    "normal": lambda mean, sd: stats.norm(mean, sd),
    "half_normal": lambda sd: stats.halfnorm(0, sd),
    "lognormal": lambda meanlog, sdlog: stats.lognorm(sdlog, scale=np.exp(meanlog)),
    "student_t": lambda df, location, scale: stats.t(df, location, scale),
    "cauchy": lambda location, scale: stats.cauchy(location, scale),
    "half_cauchy": lambda scale: stats.halfcauchy(0, scale),
    "logistic": lambda location, scale: stats.logistic(location, scale),
    "double_exponential": lambda location, scale: stats.laplace(location, scale),
    "exponential": lambda rate: stats.expon(0, 1 / rate),
    "gamma": lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    "inv_gamma": lambda shape, scale: stats.invgamma(shape, scale=scale),
    "weibull": lambda shape, scale: stats.weibull_min(shape, scale=scale),
    "beta": lambda a, b: stats.beta(a, b),
    "uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "poisson": lambda mean: stats.poisson(mean),
    "binomial": lambda size, probability: stats.binom(size, probability),
    "discrete_range": lambda lower, upper: stats.randint(lower, upper + 1),
    "multi_normal": lambda mean, covariance: stats.multivariate_normal(mean, covariance),
}


def parse_priors(entry: Entry) -> Any:
    """One prior for every shared quantity, or a table with one for each."""
    if isinstance(entry.value, dict) and entry.value:
        return {name: parse_prior(own) for name, own in entry.table().items()}
    return parse_prior(entry)


def parse_prior(entry: Entry) -> Any:
    text = entry.text(_EXAMPLE).strip()
    if text.lower() == "flat":
        return "flat"
    name, positional, named = _call(entry, text)
    if name in _FROM_R_OR_BUGS:
        raise entry.mistake(
            f"write {name} as in Stan, since R's distributions differ from those of JAGS and BUGS. "
            "JAGS's dnorm(0, 0.01) takes a precision, and is normal(0, 10). "
            f"Choose from {', '.join(FAMILIES)}."
        )
    family = FAMILIES[Entry(name, entry.file, entry.path).choice(FAMILIES)]
    signature = inspect.signature(family)
    try:
        signature.bind(*positional, **named)
    except TypeError:
        raise entry.expected(f"{name}{signature}") from None
    try:
        with np.errstate(all="ignore"):
            prior = family(*positional, **named)
            valid = name == "multi_normal" or _is_valid(prior)
    except (ValueError, np.linalg.LinAlgError):
        valid = False
    if not valid or (name == "multi_normal" and not np.allclose(prior.cov, prior.cov.T)):
        raise entry.expected(f"{name}{signature} with valid parameters, of matching lengths")
    return prior


def _is_valid(prior: Any) -> bool:
    parameters = (*prior.args, *prior.kwds.values())
    finite = all(np.isfinite(parameter).all() for parameter in parameters)
    return finite and not np.isnan(prior.support()).any()


def _call(entry: Entry, text: str) -> tuple[str, list[Any], dict[str, Any]]:
    try:
        match ast.parse(text, mode="eval").body if len(text) <= MAX_LENGTH else None:
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords):
                named = {str(each.arg): _numbers(each.value) for each in keywords}
                if len(named) == len(keywords):
                    return name.lower(), list(map(_numbers, arguments)), named
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise entry.expected(
        f"{_EXAMPLE}. Its parameters are plain numbers, bounds go in support, and a file of "
        "draws goes in prior_draws"
    )


def _numbers(node: ast.expr) -> Any:
    value = ast.literal_eval(node)
    if not is_numeric(value) or not np.isfinite(numbers := np.asarray(value, float)).all():
        raise ValueError
    return numbers[()]
