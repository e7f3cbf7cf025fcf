"""Time-varying Crump-Mode-Jagers branching processes, started by one case at time 0."""

from .processes import BellmanHarris, BranchingProcess, InhomogeneousPoisson

__all__ = ["BellmanHarris", "BranchingProcess", "InhomogeneousPoisson"]
