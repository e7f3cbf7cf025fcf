"""MCMC on a population of chains that move in step. It knows nothing of sub-models."""

from melding.kernels.hamiltonian import Hamiltonian
from melding.kernels.jumps import Jump
from melding.kernels.population import CHAINS, Move, Sampler, free_moves
from melding.kernels.refresh import MOST_REFRESHED, Refresh
from melding.kernels.swap import Supply, Swap
from melding.kernels.target import Population, Term

__all__ = [
    "CHAINS",
    "MOST_REFRESHED",
    "Hamiltonian",
    "Jump",
    "Move",
    "Population",
    "Refresh",
    "Sampler",
    "Supply",
    "Swap",
    "Term",
    "free_moves",
]
