"""Warm up a population of chains, then draw from it for as long as it takes."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from melding.arrays import Array
from melding.kernels.hamiltonian import MAX_STEPS, Hamiltonian
from melding.kernels.hierarchy import Hierarchy, ParentMove
from melding.kernels.integers import IntegerMoves
from melding.kernels.jumps import Jump, ModeJumps
from melding.kernels.target import Population
from melding.support import Support

CHAINS = 64
WALKERS = 4
WINDOWS = (8, 8, 16, 32)
LONGEST_WINDOW = 256
QUICK_MIXING = 0.15  # effective draws in a sweep


class Move(Protocol):
    def adapt(self, population: Population, recent: Array, rng: np.random.Generator) -> None:
        """Learn from recent rows, each a state followed by the draws that it holds."""

    def step(self, population: Population, rng: np.random.Generator, tuning: bool) -> None:
        """Move every chain once. Without ``tuning``, leave the target unchanged."""


def free_moves(
    free: Array,
    bounds: Support,
    jumping: Sequence[Array],
    max_steps: int = MAX_STEPS,
    hierarchy: Hierarchy | None = None,
) -> list[Move]:
    """Moves for coordinates that no supply feeds. Each ``jumping`` block may have several modes.

    ``bounds`` is of the whole state: which coordinates are integers, and where those may lie.
    """
    continuous, integer = free[~bounds.integer[free]], free[bounds.integer[free]]
    moves: list[Move] = []
    movable = continuous
    if hierarchy is not None:
        movable = np.setdiff1d(continuous, [*hierarchy.parents, *hierarchy.members])
        parents = ParentMove(hierarchy, movable)
        moves += [parents, Hamiltonian(np.union1d(movable, hierarchy.members), max_steps, parents)]
    elif len(continuous):
        moves.append(Hamiltonian(continuous, max_steps))
    if len(integer):
        moves.append(IntegerMoves(integer, bounds[integer], movable))
    alone = [block[0] for block in jumping if len(block) == 1]
    if len(others := np.setdiff1d(continuous, alone)):
        moves.append(ModeJumps(others, movable))
    share = max(0.25, 3 / max(len(jumping), 3))
    return moves + [Jump(block, movable, share) for block in jumping]


def divergent(moves: Sequence[Move]) -> float:
    """The share of trajectories that have diverged since the moves last adapted."""
    return sum(getattr(move, "divergent", 0.0) for move in moves)


class Sampler:
    def __init__(
        self, population: Population, moves: Sequence[Move], rng: np.random.Generator
    ) -> None:
        """``population`` holds candidate starts, any number of them with a finite density."""
        self.population, self.moves, self.rng = population, moves, rng
        self.thin = self.walkers = 1
        self.sweeps = 0  # over all chains
        self.rows = np.empty((0, 0, 0))

    @property
    def states(self) -> Array:
        """Shaped (chain, draw, coordinate)."""
        return self.rows[..., : self.population.states.shape[1]]

    @property
    def divergent(self) -> float:
        return divergent(self.moves)

    def warm_up(
        self,
        chains: int = CHAINS,
        cull: bool = True,
        branch: bool = False,
        longest: int = LONGEST_WINDOW,
    ) -> None:
        """Without ``cull``, chains are trusted however low their density.

        With ``branch``, they may go on at once as several walkers each.
        """
        population = self.population
        usable = np.flatnonzero(np.isfinite(population.values.sum(axis=0)))
        self._adapt(np.hstack([population.states, population.held])[None, usable])
        population.keep(np.resize(self.rng.permutation(usable), chains))
        for sweeps in WINDOWS[:-1]:
            rows = self._run(sweeps, 1, tuning=True)
            self._adapt(rows[self._replace_stragglers() if cull else slice(None), sweeps // 2 :])
        sweeps = WINDOWS[-1]
        while True:
            rows = self._run(32, sweeps // 32, tuning=True)
            self._adapt(rows[:, 8:])
            if sweeps >= longest or _settled(rows[..., : population.states.shape[1]]):
                break
            sweeps *= 2
        last = self._run(12, 1, tuning=True)
        # Short walks are safe only where chains soon forget their starts.
        states = rows[..., : population.states.shape[1]]
        if branch and efficiency(states) * 32 / sweeps > QUICK_MIXING:
            self._branch(last)

    def tune_in_place(self, sweeps: int) -> None:
        """A short warm-up in which every start keeps its own chain."""
        self._adapt(np.hstack([self.population.states, self.population.held]))
        self._adapt(self._run(sweeps, 1, tuning=True)[:, sweeps // 2 :])
        self._run(sweeps // 2, 1, tuning=True)

    def draw(self, length: int) -> None:
        """Store at least ``length`` draws of each chain."""
        length += -length % WALKERS
        rows = self._run(length // self.walkers, self.thin)
        self.rows = rows.reshape(-1, length, rows.shape[2])

    def lengthen(self) -> None:
        """Do as much work again, and keep every other draw."""
        if self.walkers == 1:
            self._branch(self.rows)
        more = self._run(self.rows.shape[1] // WALKERS, self.thin).reshape(self.rows.shape)
        self.rows = np.concatenate([self.rows, more], axis=1)[:, 1::2]
        self.thin *= 2

    def draw_until(self, length: int, worth: float, most_thin: int = 64) -> None:
        """Store draws, each worth at least ``worth`` independent ones if that can be had."""
        self.draw(length)
        while self.thin < most_thin and efficiency(self.states) < worth:
            self.lengthen()

    def _branch(self, rows: Array) -> None:
        """Python's overhead is per sweep, so each chain goes on as several walkers.

        They start from states that it passed through, and their draws count as that one chain's.
        """
        gap = rows.shape[1] // WALKERS
        starts = rows[:, gap - 1 :: gap].reshape(-1, rows.shape[2])
        states, held = np.hsplit(starts, [self.population.states.shape[1]])
        self.population = Population(self.population.terms, states, held.astype(int))
        self.walkers = WALKERS

    def _adapt(self, rows: Array) -> None:
        with np.errstate(all="ignore"):
            for move in self.moves:
                move.adapt(self.population, rows.reshape(-1, rows.shape[-1]), self.rng)

    def _run(self, length: int, thin: int, tuning: bool = False) -> Array:
        population = self.population
        size = population.states.shape[1]
        rows = np.empty((len(population), length, size + population.held.shape[1]))
        with np.errstate(all="ignore"):
            for row in range(length):
                for _ in range(thin):
                    for move in self.moves:
                        move.step(population, self.rng, tuning)
                rows[:, row, :size], rows[:, row, size:] = population.states, population.held
        self.sweeps += len(population) * length * thin
        return rows

    def _replace_stragglers(self) -> Array:
        """Early on, chains far below the rest restart from others, lest they spoil the tuning."""
        total = self.population.values.sum(axis=0)
        gap = 20 + 4 * self.population.states.shape[1] ** 0.5
        good = total >= np.quantile(total, 0.75) - gap
        others = self.rng.choice(np.flatnonzero(good), len(good))
        chains = np.where(good, np.arange(len(good)), others)
        self.population.keep(chains)
        return chains


def _settled(states: Array) -> bool:
    """Whether the chains have forgotten their starts, and the population has stopped drifting."""
    sd = np.maximum(states.std(axis=(0, 1)), 1e-300)
    drift = np.abs(states[:, :8].mean(axis=(0, 1)) - states[:, -8:].mean(axis=(0, 1))) / sd
    return bool(drift.max() < 0.4) and efficiency(states) * states.shape[1] > 3


def efficiency(states: Array) -> float:
    """Effective draws for each draw, in the worst coordinate, from the spread of chain means."""
    between = states.mean(axis=1).var(axis=0, ddof=1) * states.shape[1]
    total = states.var(axis=(0, 1))
    varying = np.ptp(states, axis=(0, 1)) > 0
    return float(np.min(total[varying] / np.maximum(between[varying], 1e-300), initial=1.0))
