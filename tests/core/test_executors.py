"""The same draws wherever the fits run, and fits that outlive the run."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from melding import Meld, Submodel, UnreliableResult, densities, pooling, split
from melding.pymc.source import PyMCSource
from melding.staged.stage_one import BRIEF_DRAWS, FIRST_DRAWS
from tests.gaussian import Gaussian

PARTS = [Gaussian("a", ["x"], 0, 1.0, 0.5), Gaussian("b", ["x"], 1, 2.0, 0.0)]


def sample(parts=PARTS, **options):
    submodels = [part.live(derived=part.name == "a") for part in parts]
    return Meld(submodels).sample(random_seed=1, progressbar=False, **options).posterior


@pytest.fixture(scope="module")
def local():
    return sample()


@pytest.fixture
def fitted(monkeypatch):
    """The sub-models that get their first fit. More draws depend on the rest of the meld."""
    names, fit = [], PyMCSource.sample

    def recording(source, draws, *arguments, **options):
        if draws in (FIRST_DRAWS, BRIEF_DRAWS):
            names.append(source.name)
        return fit(source, draws, *arguments, **options)

    monkeypatch.setattr(PyMCSource, "sample", recording)
    return names


def test_threads_and_processes_give_the_same_draws(local):
    with ThreadPoolExecutor(2) as threads:
        assert sample(executor=threads).equals(local)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert sample(executor=processes).equals(local)


def test_custom_distributions_reach_another_process():
    with pm.Model() as model:
        mu = pm.CustomDist("mu", dist=lambda size: pm.Normal.dist(size=size))
        theta = pm.Normal("theta", mu)
        pm.CustomDist("y", theta, logp=lambda y, theta: -((y - theta) ** 2), observed=[2.0, 3.0])

    def posterior(**options):
        return split(model, "theta").sample(random_seed=1, progressbar=False, **options).posterior

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert posterior(executor=processes).equals(posterior())


class Counting(ThreadPoolExecutor):
    submitted = 0

    def submit(self, *arguments):
        self.submitted += 1
        return super().submit(*arguments)


def skewed_draws(name):
    """Of a positive quantity and a count, with a prior that has to be estimated."""
    rng = np.random.default_rng(ord(name))

    def group(shape, size):
        return {
            "x": rng.gamma(shape, 2 / shape, (4, size // 4)),
            "n": rng.poisson(1, (4, size // 4)),
        }

    return Submodel.from_draws(name, ["x", "n"], group(8, 8000), group(2, 40_000))


def test_densities_are_estimated_on_the_executor():
    def posterior(**options):
        meld = Meld([skewed_draws(name) for name in "abc"])
        return meld.sample(random_seed=1, progressbar=False, **options).posterior

    with Counting(2) as executor:
        assert posterior(executor=executor).equals(posterior())
    assert executor.submitted >= 5, "three priors and two messages, and there is nothing to fit"


def test_a_density_refused_on_an_executor_names_its_submodel(rng):
    censored = {"x": rng.normal(size=(4, 2000)).clip(0)}
    parts = [
        Submodel.from_draws(n, ["x"], {"x": rng.normal(1, 0.3, (4, 500))}, censored) for n in "ab"
    ]
    with Counting(1) as executor, pytest.raises(UnreliableResult, match="prior of 'x' in '[ab]'"):
        Meld(parts).sample(random_seed=1, progressbar=False, executor=executor)
    assert executor.submitted


def test_a_users_estimator_is_not_pickled(rng):
    class Locked(densities.Normal):
        lock = threading.Lock()

    parts = [part.draws(rng) for part in [*PARTS, replace(PARTS[0], name="c")]]
    with Counting(1) as executor:
        meld = Meld(parts, estimator=Locked())
        fit = meld.sample(random_seed=1, progressbar=False, executor=executor)
    assert any("Locked" in method for method in fit["densities"]["method"].values)


def test_a_dask_cluster_survives_a_killed_worker(local):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        cluster.get_client() as client,
    ):
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            for _ in range(6000):
                if busy := [worker for worker, tasks in client.processing().items() if tasks]:
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    return killed.append(busy[0])
                time.sleep(0.01)

        (killer := threading.Thread(target=kill_a_busy_worker)).start()
        result = sample(executor=client.get_executor())
        killer.join()
    assert killed
    assert result.equals(local)


def test_a_cache_refits_only_what_changed(local, fitted, tmp_path):
    assert sample(cache=tmp_path).equals(local)
    fitted.clear()
    assert sample(cache=tmp_path).equals(local)
    assert not fitted
    assert not sample([PARTS[0], replace(PARTS[1], y=0.01)], cache=tmp_path).equals(local)
    assert set(fitted) == {"b"}


def test_a_changed_prior_is_drawn_again_though_no_probe_is_possible(tmp_path):
    def posterior(rate, **options):
        with pm.Model() as counted:
            total = pm.Poisson("total", pm.Gamma("mean", 20, rate), initval=150)
            pm.Binomial("y", total, pm.Beta("seen", 8, 12), observed=[41, 45, 36])
        with pm.Model() as census:
            pm.Normal("y", pm.DiscreteUniform("total", 0, 400), 25, observed=110)
        parts = [Submodel.from_pymc(*own, ["total"]) for own in [("a", counted), ("b", census)]]
        meld = Meld(parts, pooling.Dictatorial("b"))
        return meld.sample(random_seed=1, progressbar=False, **options).posterior

    posterior(0.2, cache=tmp_path)
    assert posterior(0.16, cache=tmp_path).equals(posterior(0.16))


def test_a_simulators_changed_prior_is_drawn_again(tmp_path):
    def forward(values):
        size = values["size"]
        return {"prediction": np.sqrt(size[..., None] - 20), "x": size / 10 - 10 + values["bias"]}

    def posterior(centre, **options):
        prior = {"size": stats.norm(centre, 10), "bias": stats.norm(0, 0.3)}
        data = {"observed": [9.0], "noise_sd": 0.5, "vectorized": True}
        simulator = Submodel.from_forward_model(
            "a", forward, ["x"], prior=prior, failure_means_impossible=True, **data
        )
        paper = Submodel.from_summary("b", ["x"], 0.5, (-0.5, 1.5), prior=stats.norm(0, 3))
        meld = Meld([simulator, paper])
        return meld.sample(random_seed=1, progressbar=False, **options).posterior

    posterior(100, cache=tmp_path)
    assert posterior(115, cache=tmp_path).equals(posterior(115))


def test_a_bound_moved_inside_a_function_is_noticed(tmp_path):
    def largest(bound):
        def logp(values):
            return -((values["x"] - 20) ** 2) / 2 if values["x"] < bound else -np.inf

        function = Submodel.from_logp("a", logp, {"x": (None, None)}, ["x"], prior="flat")
        meld = Meld([function, Submodel.from_summary("b", ["x"], 20, (18, 22), prior="flat")])
        with meld.stage_one(1, progressbar=False, cache=tmp_path) as one:
            return one.fit("a").shared.max()

    assert largest(21) < 21 < largest(30)


def test_finished_fits_survive_an_interruption_and_a_damaged_file(
    local, fitted, tmp_path, monkeypatch
):
    fit = PyMCSource.sample

    def interrupted(source, *arguments, **options):
        if source.name == "b":
            raise KeyboardInterrupt
        return fit(source, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PyMCSource, "sample", interrupted)
        sample(cache=tmp_path)
    (first,) = tmp_path.iterdir()
    fitted.clear()
    assert sample(cache=tmp_path).equals(local)
    assert fitted[0] == "b"
    first.write_bytes(first.read_bytes()[:1000])
    assert sample(cache=tmp_path).equals(local)
