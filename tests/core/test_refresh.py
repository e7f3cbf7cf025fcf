import numpy as np
from scipy import stats

from melding.kernels import Population, Refresh, Sampler, Supply, Swap, Term, free_moves
from melding.kernels import refresh as module
from melding.support import Support


def test_refreshing_alone_samples_a_curved_ridge_behind_a_supply(rng, monkeypatch):
    """x is a standard normal tilted by exp(x / 2), y is near x squared, and z near x + y."""

    def log_density(states):
        x, y, z = states.T
        return x / 2 + stats.norm.logpdf(y, x**2, 0.2) + stats.t.logpdf(z - x - y, 12)

    supplied = stats.norm.ppf((np.arange(20_000)[:, None] + 0.5) / 20_000)
    held, free = rng.integers(len(supplied), size=(512, 1)), np.array([1, 2])
    starts = np.hstack([supplied[held[:, 0]], rng.normal(size=(512, 2))])
    swap = Swap(0, Supply(np.array([0]), supplied, supplied, np.zeros(len(supplied))), free)
    move = Refresh([swap, *free_moves(free, Support.of(free.max() + 1), [])], free)
    sampler = Sampler(Population([Term(np.arange(3), log_density)], starts, held), [move], rng)
    sampler.warm_up()
    assert move.acceptance > module.AMPLE

    monkeypatch.setattr(module, "OTHERS_SHARE", 0)
    sampler.draw(1000)
    x, y, z = np.moveaxis(sampler.states, 2, 0)
    for values, truth in [(x, 0.5), (y, 1.25), ((y - x**2) ** 2, 0.04), ((z - x - y) ** 2, 1.2)]:
        means = values.mean(axis=1)
        assert abs(means.mean() - truth) < 4 * means.std() / len(means) ** 0.5
