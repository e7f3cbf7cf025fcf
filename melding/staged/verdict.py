"""Why a finished run must be refused, if it must."""

from collections.abc import Iterator

import numpy as np

from melding import convergence
from melding.plan import Plan, Role
from melding.staged import checks
from melding.staged.outcome import Outcome
from melding.staged.run import fit_complaint, relied_on
from melding.staged.stage_one import StageOne


def complaints(outcome: Outcome) -> list[str]:
    """Each names the sub-model, the quantity, the cause and the mend. The first is the root."""
    stage = outcome.stage
    plan, one, graph = stage.plan, stage.stage_one, stage.graph
    found = [fit_complaint(one, name) for name in relied_on(plan)]
    found += lost_atoms(plan, one)
    for key, cover in checks.check_cover(stage).items():
        if cover.fatal:
            found.append(
                f"{cover.uncovered:.0%} of the meld lies beyond the draws of {one.describe(key)}, "
                "where that density can only be guessed. "
                + _more(key.posterior, "The sources may conflict, or be on different scales.")
            )
    for number, supplied in enumerate(stage.supplied):
        check = checks.check_supply(stage, number)
        if check.k_hat > convergence.MAX_K_HAT or check.edge_mass > 5 * checks.EDGE_MASS:
            found.append(
                f"The draws of {one.describe(one.key(supplied.submodel))} do not reach across the "
                f"meld (k-hat {check.k_hat:.2f}, {check.edge_mass:.1%} on their edge). "
                + _more(True)
            )
    for name in plan.named(Role.MESSAGE):
        if (mass := checks.stray_mass(stage, name)) > checks.PILED:
            found.append(
                f"A few outlying draws of {one.describe(one.key(name))} lie where the other "
                f"sub-models would give them about {mass:.0%} of the meld: too few to estimate a "
                f"second mode from. {_more(True)}"
            )
    found.append(_mixing(outcome))
    budget = outcome.shared
    ess = budget.ess(budget.total)
    if not ess[column := int(np.argmin(ess))] >= convergence.LEAST_ESS:
        worst = max(budget.earlier, key=lambda key: budget.earlier[key][column], default=None)
        cause = "Stage two mixes too slowly: reparameterise the sub-models that share it."
        if worst is not None and budget.earlier[worst][column] > budget.stage_two[column]:
            cause = f"Most of the error comes from {one.describe(worst)}. {_more(worst.posterior)}"
        found.append(
            f"{graph.column_names[column]!r} has {ess[column]:.0f} effective draws, counting every "
            f"stage, and needs {convergence.LEAST_ESS}. {cause}"
        )
    found.append(checks.piled_at_bound(plan, stage.points))
    return [complaint for complaint in found if complaint]


def lost_atoms(plan: Plan, one: StageOne) -> Iterator[str]:
    """A message's atom is met only if another sub-model's values land on it."""
    messages = plan.named(Role.MESSAGE)
    met = {column for name in plan.roles if name not in messages for column in one.atoms(name)}
    for name in messages:
        if lost := sorted(set(one.atoms(name)) - met):
            yield (
                f"Sub-model {name!r}: {plan.graph.label(lost)!r} has an atom, as a censored value "
                "does, so its draws must be the proposals, and here they cannot be. Use "
                'method="staged", and let only one sub-model with an atom share each quantity.'
            )


def _more(posterior: bool, cause: str = "") -> str:
    if posterior:
        return (
            f"{cause} Give it more draws, or give the model itself so it can be refitted.".strip()
        )
    return "Give the prior as a distribution with prior=, or give more prior draws."


def _mixing(outcome: Outcome) -> str | None:
    graph = outcome.stage.graph
    column = int(outcome.r_hat.argmax())
    if outcome.r_hat[column] <= convergence.MAX_R_HAT:
        return None
    names = [name for name, columns in graph.columns.items() if column in columns]
    return (
        f"Stage two's chains disagree on {graph.column_names[column]!r} (R-hat "
        f"{outcome.r_hat[column]:.3g}). The meld of {names} may be improper under this pooling, or "
        "have modes far apart. Check that the pooled prior is proper, or reparameterise."
    )
