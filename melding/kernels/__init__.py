"""MCMC on a population of chains that move in step. It knows nothing of sub-models."""

from melding.kernels.hamiltonian import Hamiltonian
from melding.kernels.jumps import IntegerWalk, Jump
from melding.kernels.population import CHAINS, Move, Sampler, free_moves
from melding.kernels.swap import Supply, Swap
from melding.kernels.target import Population, Term

__all__ = [
    "CHAINS",
    "Hamiltonian",
    "IntegerWalk",
    "Jump",
    "Move",
    "Population",
    "Sampler",
    "Supply",
    "Swap",
    "Term",
    "free_moves",
]
