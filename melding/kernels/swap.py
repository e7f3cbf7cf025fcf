"""The stage-two move: swap the stage-one draw that a chain holds for another."""

from dataclasses import dataclass

import numpy as np

from melding.arrays import Array, normalised
from melding.densities.normals import NormalMixture
from melding.kernels.carry import Carry
from melding.kernels.target import Population


@dataclass(frozen=True, eq=False)
class Supply:
    """Draws that are the only values some coordinates may take."""

    coordinates: Array
    values: Array  # (draw, coordinate)
    real: Array  # the same on the real line
    log_weight: Array  # with every term that depends on these coordinates alone


class Swap:
    """With ``plain``, this is the published update: uniform proposals, and nothing carried."""

    def __init__(self, number: int, supply: Supply, movable: Array, plain: bool = False) -> None:
        self.number, self.supply, self.plain = number, supply, plain
        self.movable = movable[:0] if plain else movable
        self.repeats = 1
        self.proposed = self.accepted = 0

    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        supply = self.supply
        real = supply.real[recent[:, population.states.shape[1] + self.number].astype(int)]
        self.carry = Carry(population, supply.coordinates, self.movable, recent, real)
        usable = np.isfinite(supply.log_weight)
        chances = usable / usable.sum()
        if not self.carry.terms:
            chances = normalised(supply.log_weight)
        elif not self.plain:
            spread = NormalMixture.fit_normal(supply.real, chances)
            aim = NormalMixture.fit_normal(real).widened(1.5).log_density(supply.real)
            focused = normalised(np.where(usable, aim - spread.log_density(supply.real), -np.inf))
            chances = 0.25 * chances + 0.75 * focused
            if self.proposed:
                self.repeats = int(np.clip(self.proposed / (self.accepted + 1), 1, 4))
        self.cumulative = np.cumsum(chances)
        self.log_excess = supply.log_weight - np.log(chances)
        self.proposed = self.accepted = 0

    def offer(self, held: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Other draws, and the part of their log acceptance ratios that the supply gives."""
        offered = np.searchsorted(self.cumulative, rng.random(len(held)) * self.cumulative[-1])
        return offered, self.log_excess[offered] - self.log_excess[held]

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        supply, held = self.supply, population.held[:, self.number]
        for _ in range(self.repeats):
            offered, log_ratio = self.offer(held, rng)
            step = supply.real[offered] - supply.real[held]
            accepted = self.carry.propose(population, supply.values[offered], step, log_ratio, rng)
            held[accepted] = offered[accepted]
            self.proposed += len(held)
            self.accepted += int(np.count_nonzero(accepted))
