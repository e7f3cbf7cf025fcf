import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from benchmarks.branching import published_prevalence, reproduction
from melding import SpecificationError, UnreliableResult
from submodels.branching import BellmanHarris, InhomogeneousPoisson

GAMMA = stats.gamma(3)
BH = BellmanHarris(reproduction=reproduction, lifetime=GAMMA)
IP = InhomogeneousPoisson(rate=lambda t: reproduction(t) / 3, lifetime=GAMMA)
COLUMNS = [
    "prevalence",
    "cumulative_incidence",
    "incidence",
    "prevalence_variance",
    "cumulative_incidence_variance",
    "extinction",
]
BH_VALUES = {
    10: [7.41526, 14.1470, 4.03356, 95.884, 279.73, 0.28277],
    20: [70.0333, 167.573, 26.9917, 9382.5, 51601, 0.30018],
    40: [0.584013, 309.169, 0.184784, 1.6813, 179213, 0.73587],
    60: [34.9890, 383.883, 15.3288, 11658, 320032, 0.80989],
    100: [15.5023, 534.996, 7.46282, 5183.3, 942006, 0.91149],
}
IP_VALUES = {
    10: [42.0009, 61.6981, 30.0655, 5149.2, 10064, 0.49274],
    20: [2086.13, 3816.73, 897.816, 1.29925e7, 4.3346e7, 0.49823],
    40: [5.26653, 8097.17, 1.52832, 99.149, 1.9545e8, 0.58024],
}


def shortening(born):
    return stats.gamma(3, scale=1 / (1 + 0.01 * born))


@pytest.mark.parametrize(("process", "values"), [(BH, BH_VALUES), (IP, IP_VALUES)])
def test_moments_match_the_reference_table(process, values):
    moments = process.moments(horizon=max(values), step=0.1).sel(time=list(values))
    np.testing.assert_allclose(moments[COLUMNS].to_dataframe(), list(values.values()), rtol=2e-4)


def test_changing_lifetimes_match_the_reference():
    means = BellmanHarris(reproduction, shortening).means(100).sel(time=[10, 20, 40, 100])
    np.testing.assert_allclose(means.prevalence, [8.1237, 102.52, 0.20814, 47.887], rtol=2e-4)


def test_the_benchmarks_peer_is_the_published_scheme():
    prevalence = published_prevalence(reproduction, shortening, 100, 0.2)[[50, 100, 200, 500]]
    np.testing.assert_allclose(prevalence, [8.6077143, 107.200377, 0.2171058, 52.3341226], 1e-6)


def test_case_reproduction_numbers():
    np.testing.assert_allclose(BH.case_reproduction([0, 10]), [1.567785, 2.049654], rtol=1e-6)
    assert IP.case_reproduction(0) == pytest.approx(1.433809, rel=1e-6)
    late = InhomogeneousPoisson(0.5, stats.uniform(4, 2))
    assert late.case_reproduction(0) == pytest.approx(2.5, rel=1e-6)


@pytest.mark.parametrize(
    "process",
    [
        BH,
        IP,
        BellmanHarris(reproduction, lambda born: stats.gamma(2, scale=2 / (1 + born / 5)), 0.7),
        InhomogeneousPoisson(0.6, shortening, lambda age: age * np.exp(-age / 2), dispersion=0.7),
    ],
)
def test_solvers_agree_with_the_simulator(process, rng):
    times = [2, 5, 8]
    runs, moments = process.simulate(times, 40_000, rng), process.moments(8).sel(time=times)
    pairs = [(runs.prevalence == 0, moments.extinction)]
    for name in ("prevalence", "cumulative_incidence"):
        pairs += [
            (runs[name], moments[name]),
            ((runs[name] - moments[name]) ** 2, moments[f"{name}_variance"]),
            (0.9 ** runs[name], process.generating_function(0.9, 8, of=name).sel(time=times)),
        ]
    for sample, exact in pairs:
        assert (abs(sample.mean("run") - exact) < 4 * sample.std("run") / 200).all()


def test_common_renewal_equation_and_back_calculation_hold():
    means = BH.means(30, 0.05)
    time, incidence = means.time.to_numpy(), means.incidence.to_numpy()
    for node in (100, 300, 600):
        t, past, ages = time[node], incidence[: node + 1], time[node::-1]
        pressure = GAMMA.pdf(t) + integrate.simpson(past * GAMMA.pdf(ages), dx=0.05)
        alive = GAMMA.sf(t) + integrate.simpson(past * GAMMA.sf(ages), dx=0.05)
        assert incidence[node] == pytest.approx(reproduction(t) * pressure, rel=1e-5)
        assert means.prevalence[node] == pytest.approx(alive, rel=1e-5)


@given(st.floats(0.1, 0.9) | st.floats(1.1, 1.8), st.sampled_from([0.05, 0.3, 1.0, 4.0]))
def test_birth_and_death_closed_forms_hold_however_long_the_step(birth, step):
    moments = InhomogeneousPoisson(birth, stats.expon()).moments(4, step)
    growth = np.exp((birth - 1) * moments.time)
    variance = (birth + 1) / (birth - 1) * growth * (growth - 1)
    np.testing.assert_allclose(moments.prevalence, growth, rtol=1e-3)
    np.testing.assert_allclose(moments.prevalence_variance, variance, rtol=2e-3)
    np.testing.assert_allclose(moments.extinction, (growth - 1) / (birth * growth - 1), atol=1e-3)


@pytest.mark.parametrize("lockdown", [5.0, 5.1, 5.03])
def test_a_jump_in_a_function_written_for_one_time(lockdown):
    process = BellmanHarris(lambda t: 2.0 if t < lockdown else math.sqrt(0.25), stats.expon())
    expected = np.exp(lockdown - 0.5 * (10 - lockdown))
    assert process.means(10).prevalence[-1] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BellmanHarris(lambda t: 1 - t, GAMMA).means(5), "reproduction is -"),
        (lambda: BellmanHarris(2, stats.norm(3)), "positive times"),
        (lambda: BellmanHarris(2, stats.gamma(0.5)).means(5), "density must be finite"),
        (lambda: BellmanHarris(2, GAMMA, dispersion=0), "dispersion"),
        (lambda: BH.moments(100, 1e-6), "limit"),
        (lambda: BH.means(10, -1), "step=-1"),
        (lambda: BH.generating_function(2, 10), "z=2"),
        (lambda: BH.simulate([3, 1]), "increasing"),
        (lambda: BellmanHarris(1e9, GAMMA).simulate(100), "limit"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(SpecificationError, match=message):
        call()


def test_overflow_is_refused():
    with pytest.raises(UnreliableResult, match="overflows"):
        BellmanHarris(8, GAMMA).means(1000)
