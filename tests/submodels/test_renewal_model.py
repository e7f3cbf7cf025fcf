import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from scipy import optimize, stats

from melding import SpecificationError
from submodels import renewal
from submodels.renewal import Counts, Renewal, Uncertain
from submodels.renewal.coordinates import use_log_incidence

UNCOMPILED = Mode("py", None)
DATES = pd.date_range("2021-03-01", periods=28)
CASES = pd.Series(np.arange(40, 68), DATES)
GENERATION = np.array([0, 0.2, 0.5, 0.3])
SURVEY = pd.DataFrame(
    {"start_date": DATES[[0, 14]], "end_date": DATES[[9, 27]], "positive": [20, 30], "tested": 5000}
).assign(positivity=0.004, lower95=0.003, upper95=0.0053)
PCR = pd.DataFrame(
    np.random.default_rng(0).normal([1.5, 2.2, -1.1, 3.2], [0.2, 0.2, 0.01, 0.2], (200, 4)),
    columns=renewal.PcrPositivity.columns,
)


def draws_of(model, size=1, **given):
    """A stand-in fit that repeats one point: the given values, and the priors' centres."""
    built = model.to_pymc()
    arrays = {}
    for variable in built.free_RVs:
        centre = pm.distributions.distribution.support_point(variable).eval(mode=UNCOMPILED)
        value = np.broadcast_to(given.get(variable.name, centre), (1, size, *centre.shape))
        dims = built.named_vars_to_dims.get(variable.name, ["other"] * centre.ndim)
        coords = {dim: np.array(built.coords[dim]) for dim in dims if dim in built.coords}
        arrays[variable.name] = xr.DataArray(value, coords, ("chain", "draw", *dims))
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays)})


def curves(model, **given):
    return model.predict(draws_of(model, **given)).posterior.to_dataset().squeeze()


@given(st.lists(st.floats(0.2, 3), min_size=1, max_size=30))
def test_the_recursion_is_the_common_renewal_equation(reproduction):
    infections = renewal.renew(np.array(reproduction), GENERATION[1:], np.full(3, 5.0))
    infections = infections.eval(mode=UNCOMPILED)
    pressure = np.convolve(infections, GENERATION)[3 : len(infections)]
    np.testing.assert_allclose(infections[3:], reproduction * pressure)
    simulated = renewal.simulate_infections(reproduction, GENERATION, 5)
    np.testing.assert_allclose(infections[3:], simulated)


def test_the_adjoint_matches_finite_differences_in_every_input(rng):
    def renew(reproduction, generation, seeds, imports, pool, excess, shocks):
        return renewal.renew(
            reproduction,
            generation,
            seeds,
            imports=imports,
            pool=pool,
            excess=excess,
            shocks=shocks,
        )

    point = [rng.uniform(0.5, 2, size) for size in (9, 3, 5, 9, 2, 9, 9)]
    point[4] *= 100
    pytensor.gradient.verify_grad(renew, point, rng=rng, mode=UNCOMPILED, rel_tol=1e-6, eps=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        Renewal(
            Counts(
                CASES, delay=renewal.UncertainDelay(3, 1, 0.3, 0.2), ascertainment=Uncertain(1, 1)
            ),
            renewal.UncertainDelay(4, 2, 0.5, 0.3),
            renewal.Spline(),
            imports=CASES[3:6],
            population=1e4,
            susceptible=0.9,
            offspring_dispersion=0.5,
        ),
        Renewal(
            [
                renewal.SurveyEstimates(SURVEY, positivity=renewal.PcrPositivity(PCR)),
                renewal.SurveyCounts(SURVEY, "swabs", positivity=stats.gamma(4)),
                Counts(CASES, noise="poisson", ascertainment=renewal.RandomWalk(14)),
            ],
            GENERATION,
            renewal.Covariates(CASES.to_frame("mobility") / 100, renewal.GaussianProcess()),
            population=1e5,
        ),
    ],
)
def test_whole_models_pass_a_finite_difference_check_and_forecast(model, rng):
    built = model.to_pymc()
    logp = built.logp()
    density = built.compile_fn(
        [logp, *pt.grad(logp, built.value_vars)], inputs=built.value_vars, mode=UNCOMPILED
    )
    start = pm.initial_point.make_initial_point_fn(model=built, jitter_rvs=set())
    point = {name: x + 0.02 * rng.normal(size=x.shape) for name, x in start(1).items()}
    for variable, gradient in zip(built.value_vars, density(point)[1:], strict=True):
        name, step = variable.name, 1e-6 * rng.normal(size=gradient.shape)
        above, below = (density(point | {name: point[name] + x})[0] for x in (step, -step))
        assert (above - below) / 2 == pytest.approx(np.sum(gradient * step), rel=1e-4), name

    fit = draws_of(model)
    now, ahead = model.predict(fit), model.forecast(fit, 14, random_seed=1)
    past = ahead.posterior["infections"][..., :-14]
    np.testing.assert_allclose(past, now.posterior["infections"])
    assert ahead.posterior_predictive.cases_date[-1] == DATES[-1] + pd.Timedelta(days=14)
    assert ahead.observed_data.equals(now.observed_data)


def test_streams_are_delayed_sums_of_infections():
    weekly = pd.Series([300, np.nan, 500], DATES[[13, 20, 27]])
    streams = [
        Counts(weekly, covers="week_ending", delay=[0, 0.25, 0.75], ascertainment=0.4),
        renewal.SurveyCounts(SURVEY, positivity=[0, 1, 0.5]),
    ]
    model = Renewal(streams, GENERATION, population=1e5, start="2021-02-20")
    found = curves(model, log_reproduction=np.linspace(0.3, -0.2, 7))
    infections = found.infections.to_pandas()
    reports = 0.4 * (0.25 * infections.shift(1) + 0.75 * infections.shift(2))
    prevalence = (infections.shift(1) + 0.5 * infections.shift(2)) / 1e5
    np.testing.assert_allclose(found.cases_expected, reports.rolling(7).sum()[DATES[[13, 27]]])
    np.testing.assert_allclose(
        found.survey_expected, [prevalence[DATES[:10]].mean(), prevalence[DATES[14:]].mean()]
    )


def test_weekday_effects_fall_on_their_own_days():
    found = curves(Renewal(Counts(CASES), GENERATION), cases_weekday_contrast=np.arange(6) / 5)
    effects = found.cases_weekday.sel(weekday=DATES.day_name().str[:3].to_numpy())
    np.testing.assert_allclose(found.cases_expected.values / found.infections.values, effects)
    assert effects.mean() == pytest.approx(1)


def test_seeds_continue_smoothly_into_the_epidemic():
    model = Renewal(Counts(CASES), stats.gamma(4, scale=1.25))
    growth = np.diff(np.log(curves(model, log_reproduction=np.log(2)).infections))
    np.testing.assert_allclose(growth, 0.8 * (2**0.25 - 1), rtol=0.01)


def test_depletion_reaches_the_final_size_of_the_sir_model():
    model = Renewal(Counts(CASES), GENERATION, population=1e8, susceptible=0.8, end="2021-09-01")
    found = curves(model, log_reproduction=np.log(2.5))
    attack = found.infections.sum().item() / 1e8
    assert attack == pytest.approx(0.8 * (1 - np.exp(-2.5 * attack)), rel=1e-4)
    assert found.reproduction[-1] == pytest.approx(2.5 * (0.8 - attack))


def test_each_import_starts_a_chain_of_known_size():
    model = Renewal(
        Counts(CASES), GENERATION, imports=pd.Series([30], DATES[[4]]), end="2021-07-01"
    )
    found = curves(model, log_reproduction=np.log(0.5), log_initial_infections=-30)
    assert found.infections.sel(date=DATES[4]) == pytest.approx(30)
    assert found.infections.sum() == pytest.approx(60)


def test_random_infections_have_the_moments_of_the_branching_process(rng):
    model = Renewal(Counts(CASES), GENERATION, offspring_dispersion=0.5)
    shocks = rng.normal(size=(2000, 28))
    ours = curves(model, size=2000, infection_shock=shocks, log_initial_infections=np.log(200))
    exact = [
        renewal.simulate_infections(
            np.ones(28), GENERATION, 200, offspring_dispersion=0.5, random_seed=rng
        )
        for _ in range(2000)
    ]
    for power in (1, 2):
        a, b = ((np.array(x)[:, [0, 27]] - 200) ** power for x in (ours.infections, exact))
        assert (abs(a.mean(0) - b.mean(0)) < 4 * np.sqrt((a.var(0) + b.var(0)) / 2000)).all()


def test_an_uncertain_delay_at_its_centre_is_the_discretised_one():
    delay = renewal.UncertainDelay(5, 2, 0.5, 0.3)
    found = [
        curves(
            Renewal(Counts(CASES, delay=x), GENERATION),
            log_reproduction=0.3,
            cases_delay_mean=5,
            cases_delay_sd=2,
        ).cases_expected
        for x in (delay, delay.typical)
    ]
    np.testing.assert_allclose(*found, rtol=2e-4)


def test_the_random_walk_has_its_stated_density_and_draws(rng):
    built = Renewal(Counts(CASES), GENERATION, renewal.RandomWalk(7, 0.2, 1.5, 0.3)).to_pymc()
    walk = built["log_reproduction"]
    value = rng.normal(size=5)
    first, steps = stats.norm(np.log(1.5), 0.3), stats.multivariate_t(np.zeros(4), 0.04, df=4)
    expected = first.logpdf(value[0]) + steps.logpdf(np.diff(value))
    assert pm.logp(walk, value).eval(mode=UNCOMPILED) == pytest.approx(expected)
    draws = pm.draw(walk, 2000, random_seed=1, mode=UNCOMPILED)
    assert stats.kstest(draws[:, 0], first.cdf).pvalue > 1e-3
    assert stats.kstest((np.diff(draws) ** 2).mean(axis=1) / 0.04, stats.f(4, 4).cdf).pvalue > 1e-3


@pytest.mark.parametrize("trend", [renewal.RandomWalk(), renewal.GaussianProcess()])
def test_forecasts_from_the_prior_follow_the_prior_of_a_longer_model(trend):
    options = {"population": 1e6, "susceptible": 1}
    short, long = (
        Renewal(Counts(CASES), GENERATION, trend, end=end, **options)
        for end in (None, "2021-04-11")
    )
    prior, longer = (
        pm.draw(model.to_pymc()["log_reproduction"], 1500, random_seed=seed, mode=UNCOMPILED)
        for seed, model in enumerate((short, long))
    )
    ahead = short.forecast(draws_of(short, 1500, log_reproduction=prior), 14, random_seed=1)
    continued = ahead.posterior["log_reproduction"].values[0]
    assert stats.ks_2samp(*(x[:, -1] - x[:, -3] for x in (continued, longer))).pvalue > 1e-3


def test_sampling_coordinates_invert_and_have_the_right_jacobian(rng):
    built = Renewal(Counts(CASES), GENERATION).to_pymc()
    use_log_incidence(built, GENERATION)
    walk, level = built["log_reproduction"], built["log_initial_infections"]
    transform, value, point = built.rvs_to_transforms[walk], pt.vector(), rng.normal(0, 0.3, 5)
    moved = transform.forward(value).eval({value: point, level: 3.0}, mode=UNCOMPILED)
    outputs = [transform.backward(value), transform.log_jac_det(value)]
    back = pytensor.function([value, built.rvs_to_values[level]], outputs, mode=UNCOMPILED)
    np.testing.assert_allclose(back(moved, 3.0)[0], point)
    jacobian = optimize.approx_fprime(moved, lambda x: back(x, 3.0)[0])
    assert back(moved, 3.0)[1] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


def test_a_fit_of_other_dates_is_refused():
    other = Renewal(Counts(CASES.shift(3, freq="D")), GENERATION)
    with pytest.raises(SpecificationError, match="does not match"):
        Renewal(Counts(CASES), GENERATION).forecast(draws_of(other), 7)


def test_baltimore_tracks_epiestim(shared):
    files = {
        x: pd.read_csv(shared / f"data/outbreaks/flu1918_baltimore_{x}.csv")
        for x in ("incidence", "serial_interval", "epiestim_r")
    }
    model = Renewal(Counts(files["incidence"]), files["serial_interval"].probability)
    fit = model.fit(random_seed=1)
    theirs = files["epiestim_r"]
    weekly = fit.posterior["reproduction"].rolling(date=7).mean().sel(date=theirs.day_end.values)
    mean, sd = weekly.mean(("chain", "draw")).values, weekly.std(("chain", "draw")).values
    assert (abs(mean - theirs["mean"]) / np.hypot(sd, theirs["sd"])).median() < 1
    assert fit.sample_stats["diverging"].mean() < 0.005
