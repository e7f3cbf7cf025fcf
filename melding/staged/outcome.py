"""What a run of stage two achieved, and which step must do more for it to reach its target."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from melding import convergence
from melding.arrays import Array
from melding.pooling.rule import Key
from melding.staged.attach import Attached, attach, exact_variables
from melding.staged.error import ErrorModel
from melding.staged.stage_two import StageTwo


class Outcome:
    """One run of stage two, with everything known about it."""

    def __init__(self, stage: StageTwo) -> None:
        self.stage = stage
        self.errors = ErrorModel(stage)
        self.shared = self.errors.budget(stage.points)
        self.budgets = [(self.shared, convergence.SHARED_ESS)]
        scalars = [
            values
            for own in exact_variables(stage, scalars=True).values()
            for _, values in own.values()
            if values.dtype.kind in "fiu" and np.isfinite(values).all()
        ]
        if scalars:
            own_budget = self.errors.budget(np.column_stack(scalars).astype(float))
            self.budgets.append((own_budget, convergence.OWN_ESS))

    @cached_property
    def attached(self) -> dict[str, Attached]:
        return attach(self.stage)

    @cached_property
    def r_hat(self) -> Array:
        return convergence.r_hat(self.stage.shared)

    def stage_two_shortfall(self) -> float:
        """How many times longer stage two must run for its error to fit the allowance."""
        worst = 0.0
        for budget, target in self.budgets:
            allowed = budget.variance / target
            room = 0.97 * allowed - budget.stage_one
            room = np.where(room > 0.3 * allowed, room, 0.45 * allowed)
            room = np.maximum(room, np.minimum(budget.stage_one / 8, 2 * allowed))
            worst = max(worst, float(np.max(budget.stage_two / np.maximum(room, 1e-300))))
        # Ranks can disagree between chains long after their means agree.
        return worst if worst > 1 else max(worst, float(self.r_hat.max() - 1) / 0.03)

    def stage_one_shortfall(self, fixed: set[Key], patience: float) -> dict[Key, float]:
        """How many times more draws each earlier step needs, of those that can give more."""
        factors: dict[Key, float] = {}
        for budget, target in self.budgets:
            allowed = budget.variance / target
            shares = {k: np.maximum(v, 0) for k, v in budget.earlier.items() if k not in fixed}
            growable = np.maximum(sum(budget.earlier[key] for key in shares), 0)
            stuck = np.maximum(budget.stage_one - growable, 0)
            stage_two = np.minimum(budget.stage_two, 0.45 * allowed)
            room = np.maximum(allowed - stage_two - stuck, np.maximum(0.3 * allowed, stuck / 4))
            short = growable > patience * room
            if not short.any():
                continue
            # Errors are measured with noise, so near misses would each cost a round of their own.
            short = growable > 0.7 * room
            # Stage two's own error varies from run to run, so leave it room.
            room = np.minimum(room, np.maximum(0.5 * allowed, stuck / 4))
            for key, factor in _allocate(shares, 0.75 * room, short).items():
                factors[key] = max(factors.get(key, 1.0), factor)
        return factors


def _allocate(shares: dict[Key, Array], room: Array, short: Array) -> dict[Key, float]:
    """Split the room among the errors, asking more of prior draws since they are cheap."""
    claims = {k: np.sqrt(v[short] * (1 if k.posterior else 0.1)) for k, v in shares.items()}
    total = sum(claims.values())
    factors = {
        key: float(np.max(shares[key][short] * total / (claim + 1e-300) / room[short]))
        for key, claim in claims.items()
    }
    matters = {key: (shares[key] > 0.2 * room / len(shares))[short].any() for key in shares}
    return {key: factor for key, factor in factors.items() if factor > 1.15 and matters[key]}
