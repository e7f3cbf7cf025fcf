import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph import vectorize_graph
from scipy import stats
from scipy.special import expit, logsumexp

from melding import SpecificationError
from submodels import owls
from submodels._kernel import apply_kernel
from submodels._owl_counts import counts_log_mass
from submodels._owl_population import draw_population, population_log_mass

PYTHON = pytensor.compile.Mode("py", None)
YEARLY, M_ARRAY = owls.simulate(1)
COUNTS = YEARLY["count"].to_numpy()
recruitments, survivals = st.floats(0.1, 0.9), st.floats(0.2, 0.9)


def run(kernel, parameters, data):
    value, jacobian = np.zeros((1, 1)), np.zeros((1, 1, 2))
    kernel(np.array([parameters], float), np.array(data, float), value, jacobian)
    return value[0, 0], jacobian[0, 0]


def first_year_mass(sizes):
    totals = (np.indices((50, 50, 50)) + 1).sum(axis=0).ravel()
    return np.bincount(totals, minlength=1000)[sizes] / 50**3


def plain_counts_log_mass(recruitment, survival, counts, n_sizes=160):
    sizes = np.arange(n_sizes)
    recruits = stats.poisson.pmf(sizes, sizes[:, None] * recruitment)
    survivors = stats.binom.pmf(sizes, sizes[:, None], survival)
    moves = np.array([np.convolve(*row)[:n_sizes] for row in zip(recruits, survivors, strict=True)])
    mass = first_year_mass(sizes)
    for seen in stats.poisson.pmf(np.array(counts)[:, None], sizes):
        joint = mass * seen
        mass = joint @ moves
    return np.log(joint.sum())


def plain_population_log_mass(recruitment, survival, path):
    survivors, before, now = np.arange(max(path) + 1)[:, None], path[:-1], path[1:]
    terms = stats.binom.logpmf(survivors, before, survival)
    terms += stats.poisson.logpmf(now - survivors, before * recruitment)
    return np.log(first_year_mass(path[0])) + logsumexp(terms, axis=0).sum()


def plain_recapture_log_mass(point, m_array):
    total = 0.0
    for sex, age, released, *fates in m_array.itertuples(index=False):
        logit = point["survival_intercept"] + point["survival_male"] * (sex == "male")
        found = expit(point["recapture_intercept"] + point["recapture_male"] * (sex == "male"))
        unseen = expit(logit + point["survival_adult"] * (age == "adult"))
        chances = np.zeros(25)
        for column in range(released - 1, 25):
            chances[column] = unseen * found[column]
            unseen *= (1 - found[column]) * expit(logit + point["survival_adult"])
        if sum(fates):
            total += stats.multinomial.logpmf(fates, sum(fates), [*chances, 1 - chances.sum()])
    return total


@given(recruitments, survivals)
def test_the_banded_sum_loses_nothing(recruitment, survival):
    value, _ = run(counts_log_mass, [recruitment, survival], COUNTS)
    assert value == pytest.approx(plain_counts_log_mass(recruitment, survival, COUNTS), abs=1e-6)


@pytest.mark.parametrize("counts", [[4, 0, 0, 0], [0, 0, 3, 1], [120, 150, 190, 260]])
def test_the_sum_covers_extinction_and_large_counts(counts):
    value, _ = run(counts_log_mass, [0.5, 0.6], counts)
    assert value == pytest.approx(plain_counts_log_mass(0.5, 0.6, counts, 500), abs=1e-6)


@given(recruitments, survivals, st.sampled_from([1, 3, 40]))
def test_a_path_has_its_exact_mass(recruitment, survival, scale):
    path = np.r_[20, scale * (COUNTS + 1)]
    value, _ = run(population_log_mass, [recruitment, survival], path)
    assert value == pytest.approx(plain_population_log_mass(recruitment, survival, path))


@pytest.mark.parametrize("path", [[2, 5], [151, 100], [-1, 4], [5, -1], [5, 0, 1]])
def test_impossible_paths_have_no_mass(path):
    assert run(population_log_mass, [0.4, 0.6], path)[0] == -np.inf


@pytest.mark.parametrize("kernel", [counts_log_mass, population_log_mass])
@given(recruitments, survivals, st.sampled_from([COUNTS + 3, [5, 2, 1, 0, 0]]))
def test_gradients_match_differences(kernel, recruitment, survival, data):
    point = np.array([recruitment, survival])
    differences = [
        (run(kernel, point + step, data)[0] - run(kernel, point - step, data)[0]) / 2e-6
        for step in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(run(kernel, point, data)[1], differences, atol=1e-5, rtol=1e-6)


def test_prior_draws_follow_the_mass_function(rng):
    paths = draw_population(0.4, 0.6, np.arange(2), rng, size=200_000)
    chance = np.exp([run(population_log_mass, [0.4, 0.6], [n, 70])[0] for n in range(151)]).sum()
    assert stats.binomtest(int(np.sum(paths[:, 1] == 70)), len(paths), chance).pvalue > 1e-3
    assert draw_population(500.0, 0.9, np.arange(100), rng).min() > 0


def test_a_kernel_compiles_with_its_gradient_and_vectorises():
    recruitment, many = pt.dscalar(), pt.dvector()
    value = apply_kernel(counts_log_mass, [recruitment, 0.6], COUNTS)[0]
    outputs = vectorize_graph([value, pt.grad(value, recruitment)], {recruitment: many})
    values, slopes = pytensor.function([many], outputs, mode="NUMBA")([0.3, 0.4])
    expected = [run(counts_log_mass, [each, 0.6], COUNTS) for each in (0.3, 0.4)]
    np.testing.assert_allclose(values, [value for value, _ in expected])
    np.testing.assert_allclose(slopes, [gradient[0] for _, gradient in expected])


@pytest.mark.parametrize("latent", [False, True])
def test_the_joint_model_and_the_chain_have_the_specified_density(latent, rng):
    point = {
        "survival_intercept": -2.5,
        "survival_adult": 3.1,
        "survival_male": 0.3,
        "recapture_male": -0.4,
        "recapture_intercept": rng.normal(size=25),
        "log_immigration": -1.2,
    }
    prior = {name: stats.norm.logpdf(value, 0, 2).sum() for name, value in point.items()}
    point |= {"fecundity_interval__": -1.0, "population": COUNTS + 3}
    fecundity = 10 * expit(-1.0)
    rates = fecundity * expit(-2.5) / 2 + np.exp(-1.2), expit(0.6)
    if latent:
        counts = plain_population_log_mass(*rates, COUNTS + 3)
        counts += stats.poisson.logpmf(COUNTS, COUNTS + 3).sum()
    else:
        counts = plain_counts_log_mass(*rates, COUNTS)
    nests = stats.poisson.logpmf(YEARLY.fledglings, YEARLY.breeding_females * fecundity)[:25].sum()
    expected = counts + nests + plain_recapture_log_mass(point, M_ARRAY)
    expected += sum(prior.values()) - np.log(10)

    def log_density(model):
        values = {value: point[value.name] for value in model.value_vars}
        return model.logp(jacobian=False).eval(values, mode=PYTHON)

    tables = YEARLY.sample(frac=1, random_state=1), M_ARRAY.sample(frac=1, random_state=1)
    assert log_density(owls.joint_model(*tables, latent)) == pytest.approx(expected)
    shared_twice = prior["survival_intercept"] + prior["survival_adult"] - np.log(10)
    chain = owls.chain_models(*tables, latent).values()
    assert sum(map(log_density, chain)) == pytest.approx(expected + shared_twice)


def test_latent_counts_start_from_a_possible_path():
    yearly = YEARLY.assign(count=np.r_[1, 0, COUNTS[2:]])
    start = owls.chain_models(yearly, M_ARRAY, latent_counts=True)["counts"].initial_point()
    assert np.isfinite(run(population_log_mass, [0.4, 0.6], start["population"])[0])


def test_the_real_tables_have_the_simulated_layout(shared):
    yearly, m_array = (pd.read_csv(shared / f"data/owls/{n}.csv") for n in ("yearly", "m_array"))
    assert list(yearly) == list(YEARLY) and list(m_array) == list(M_ARRAY)
    assert list(owls.chain_models(yearly, m_array)) == ["recapture", "counts", "nests"]


@pytest.mark.parametrize(
    ("yearly", "m_array", "message"),
    [
        (M_ARRAY, YEARLY, "no columns named 'year'"),
        (YEARLY.drop(index=4), M_ARRAY, "no row for year 5"),
        (YEARLY.assign(year=[*range(1, 26), 10**11]), M_ARRAY, "no row for year 26"),
        (YEARLY[:-1], M_ARRAY, "'year_26'.*same years"),
        (YEARLY[:1], M_ARRAY, "needs 2 to 100 years"),
        (YEARLY.assign(count=5000), M_ARRAY, "too large"),
        (YEARLY.assign(breeding_females=0), M_ARRAY, "no breeding_females in year"),
        (YEARLY, M_ARRAY.drop(columns="never"), "'never'"),
        (YEARLY, M_ARRAY[1:], "no row for sex female, age juvenile, release_year 1"),
        (YEARLY, M_ARRAY.assign(year_2=1), "released in year 2 and recaptured in year_2"),
    ],
)
def test_bad_tables_are_refused(yearly, m_array, message):
    with pytest.raises(SpecificationError, match=message):
        owls.chain(yearly, m_array)


def test_threads_give_each_row_what_it_gets_alone(rng):
    recruitments = rng.uniform(0.1, 2, 41)
    recruitments[[3, 30]] = 900.0, np.nan
    many = pt.dvector()
    values = apply_kernel(counts_log_mass, [many, 0.6], COUNTS, slow=True)[:, 0]
    both = pytensor.function([many], [values, pt.grad(values.sum(), many)], mode="FAST_COMPILE")
    alone = [run(counts_log_mass, [each, 0.6], COUNTS) for each in recruitments]
    np.testing.assert_array_equal(both(recruitments), np.transpose([(v, g[0]) for v, g in alone]))
