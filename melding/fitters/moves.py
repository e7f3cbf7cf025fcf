"""Metropolis-Hastings moves for a batch of walkers. They adapt only when asked to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import numpy as np

from .mixture import Mixture

type LogDensity = Callable[[np.ndarray], np.ndarray]

_MOST_COMPONENTS = 32


class Walkers(NamedTuple):
    points: np.ndarray
    log_density: np.ndarray


class Move(Protocol):
    def advance(
        self, target: LogDensity, rng: np.random.Generator, walkers: Walkers
    ) -> tuple[Walkers, Self]:
        """One step, and a copy of the move tuned by it. Keep the copy only during warm-up."""

    def learnt(self, rng: np.random.Generator, visited: Walkers, worth: float) -> Self:
        """A copy shaped like the points visited, which are worth ``worth`` independent draws."""


def _accept(
    target: LogDensity,
    rng: np.random.Generator,
    walkers: Walkers,
    proposed: np.ndarray,
    log_correction: np.ndarray | float,
) -> tuple[Walkers, np.ndarray]:
    density = target(proposed)
    with np.errstate(invalid="ignore"):
        accepted = -rng.exponential(size=len(density)) < (
            density - walkers.log_density + log_correction
        )
    points = np.where(accepted[:, None], proposed, walkers.points)
    return Walkers(points, np.where(accepted, density, walkers.log_density)), accepted


@lru_cache(maxsize=2)
def _blend(learnt: Mixture, kept: Mixture, reserve: float) -> Mixture:
    return Mixture.blend([learnt, kept], [1 - reserve, reserve])


@dataclass(frozen=True)
class RandomWalkMove:
    shape: Mixture
    scale: float

    def advance(
        self, target: LogDensity, rng: np.random.Generator, walkers: Walkers
    ) -> tuple[Walkers, Self]:
        noise = rng.standard_normal(walkers.points.shape) @ self.shape.factors[0].T
        moved, accepted = _accept(target, rng, walkers, walkers.points + self.scale * noise, 0.0)
        return moved, replace(self, scale=self.scale * np.exp(0.3 * (accepted.mean() - 0.28)))

    def learnt(self, rng: np.random.Generator, visited: Walkers, worth: float) -> Self:
        return replace(self, shape=self.shape.refit(visited.points, worth))


@dataclass(frozen=True)
class MixtureMove:
    """Independent draws from a mixture where they are accepted, and local steps where not."""

    mixture: Mixture
    kept: Mixture | None = None  # never refitted, so it stays where no walker happens to be
    reserve: float = 0.05  # the share of proposals that come from it
    step: float = 0.7
    jump_acceptance: float = 0.7
    tiled: int = 0  # components laid over the points, once the first shape has proved poor

    @property
    def _proposal(self) -> Mixture:
        return self.mixture if self.kept is None else _blend(self.mixture, self.kept, self.reserve)

    def advance(
        self, target: LogDensity, rng: np.random.Generator, walkers: Walkers
    ) -> tuple[Walkers, Self]:
        mixture = self._proposal
        jumps = rng.random(len(walkers.points)) < np.clip(1.5 * self.jump_acceptance, 0.05, 0.9)
        # Steps of many sizes free a walker from wherever the mixture fits badly.
        shrink = np.maximum(rng.uniform(-15, 5, (len(jumps), 1)), 0)
        steps = self.step * np.exp(-shrink)
        proposed = mixture.move(rng, walkers.points, steps)
        proposed[jumps] = mixture.draw(rng, int(jumps.sum()))
        before, after = mixture.log_density(np.vstack([walkers.points, proposed])).reshape(2, -1)
        moved, accepted = _accept(target, rng, walkers, proposed, before - after)
        step = self.step * np.exp(0.5 * np.mean((accepted - 0.3) * (~jumps & (shrink[:, 0] == 0))))
        change = np.sum((accepted - self.jump_acceptance) * jumps) / (jumps.sum() + 100)
        return moved, replace(
            self, step=min(step, 1.0), jump_acceptance=self.jump_acceptance + change
        )

    def learnt(self, rng: np.random.Generator, visited: Walkers, worth: float) -> Self:
        # Along a thin ridge, walkers learn its local shape long before they have travelled it.
        moved = np.count_nonzero(np.diff(visited.log_density))
        worth = max(worth, moved * self.step**2 / 4)
        # Points where the mixture is too thin count for more, which draws it into the tails.
        excess = visited.log_density - self.mixture.log_density(visited.points)
        emphasis = np.exp(
            np.clip(excess - np.median(excess), -0.5, 2.5) / max(1, self.mixture.size / 4)
        )
        affordable = min(int(worth / (self.mixture.size + 3) ** 2), _MOST_COMPONENTS)
        poor = self.jump_acceptance < 0.55
        mixture, count = self.mixture, self.tiled
        if affordable > 1 and (poor or self.tiled):
            count = min(affordable, max(4, self.tiled * (4 if poor else 1)))
            mixture = Mixture.tiling(visited.points, count)
        return replace(self, mixture=mixture.refit(visited.points, worth, emphasis), tiled=count)
