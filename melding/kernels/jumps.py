"""Moves that gradients cannot make: along integers, and between modes."""

import numpy as np

from melding.arrays import Array, moments
from melding.densities.normals import NormalMixture
from melding.kernels.carry import Carry
from melding.kernels.target import Population


class IntegerWalk:
    """Symmetric random walks on integer coordinates: each alone, then all together."""

    def __init__(self, coordinates: Array, movable: Array) -> None:
        self.coordinates, self.movable = coordinates, movable
        self.joint_scale = 2.0 / len(coordinates) ** 0.5

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        def carry(block: Array) -> Carry:
            return Carry(population, block, self.movable, recent, recent[:, block])

        self.single = [carry(self.coordinates[[site]]) for site in range(len(self.coordinates))]
        self.joint = carry(self.coordinates)
        covariance = moments(recent[:, self.coordinates])[1] + 0.05 * np.eye(len(self.single))
        self.root = np.linalg.cholesky(covariance)
        self.scales = 2.4 / np.sqrt(np.diag(np.linalg.inv(covariance)))

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        noise = rng.standard_normal((len(self.single), len(population), 1))
        for site, carry in enumerate(self.single):
            step = np.sign(noise[site]) * np.ceil(np.abs(noise[site]) * self.scales[site])
            accepted = self._walk(population, carry, step, rng)
            if tuning:
                self.scales[site] *= np.exp(accepted - 0.35)
        for _ in range(min(len(self.single) - 1, 4)):
            noise = rng.standard_normal((len(population), len(self.single)))
            step = np.rint(self.joint_scale * noise @ self.root.T)
            accepted = self._walk(population, self.joint, step, rng)
            if tuning:
                self.joint_scale *= np.exp(0.3 * (accepted - 0.25))

    @staticmethod
    def _walk(population: Population, carry: Carry, step: Array, rng: np.random.Generator) -> float:
        values = population.states[:, carry.block] + step
        return float(carry.propose(population, values, step, 0.0, rng).mean())


class Jump:
    """Independent proposals near where any chain has been. It rests if they are never taken."""

    def __init__(self, coordinates: Array, movable: Array, share: float = 1.0) -> None:
        """It is tried in ``share`` of the sweeps."""
        self.coordinates, self.movable, self.share = coordinates, movable, share
        self.acceptance = 1.0

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        points = recent[:, self.coordinates]
        movable = np.setdiff1d(self.movable, self.coordinates)
        self.carry = Carry(population, self.coordinates, movable, recent, points)
        overall = NormalMixture.fit_normal(points)
        centres = points[rng.integers(len(points), size=48)]
        # Kernels that are narrow only along the direction in which modes are likeliest to part.
        sd = np.sqrt(np.diag(overall.covariances[0]))
        variances, axes = np.linalg.eigh(overall.covariances[0] / sd / sd[:, None])
        along = (centres - overall.means[0]) / sd @ axes[:, -1]
        variances[-1] *= 0.03
        kernels = NormalMixture.around(
            overall.means[0] + np.outer(along, axes[:, -1] * sd),
            (axes * variances) @ axes.T * sd * sd[:, None],
        )
        wide = overall.widened(1 + 3 / len(self.coordinates))
        self.proposal = NormalMixture.blend([kernels, wide], [0.7, 0.3])

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        if (not tuning and self.acceptance < 0.03) or rng.random() > self.share:
            return
        current = population.states[:, self.coordinates]
        offered = self.proposal.sample(len(current), rng)
        log_density = self.proposal.log_density(np.concatenate([current, offered])).reshape(2, -1)
        accepted = self.carry.propose(
            population, offered, offered - current, log_density[0] - log_density[1], rng
        )
        if tuning:
            self.acceptance += 0.2 * (accepted.mean() - self.acceptance)
