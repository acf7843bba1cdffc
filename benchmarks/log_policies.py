"""A suite's log through `po.fit`, and the learned policy as the suite's kind of rule."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from log_suite import Array, Family, State

import posterity as po
from posterity.offline.covariates.features import ACTION_DECAY, expand


def fitted(family: Family, log: pd.DataFrame) -> po.Fit:
    """With the defaults, and only what an analyst would know."""
    return po.fit(
        log,
        po.Discounted(family.discount) if family.discount else po.Horizon(family.steps),
        state=family.covariates,
        probability="probability" if family.recorded else None,
        available="available" if "available" in log else None,
    )


def stepwise(family: Family, fit: po.Fit, by_tree: bool = False) -> Callable[[State], Array]:
    """What `fit.recommend` gives, with the history kept up as a simulation runs.

    Giving `recommend` all the earlier rows at each step would cost the square of the horizon.
    """
    policy, space = fit.estimator.policy.with_history, fit.estimator.steps.space
    history, kept = policy.learned.history, {}
    codes = {
        name: np.array([-1 if (at := levels.get(label)) is None else at for label in "abcdefgh"])
        for name, levels in space.categories.items()
    }

    def rule(s: State) -> Array:
        step, rows = s["time"][0], len(s["time"])
        columns = [1.0 * (codes[x][s[x]] if x in codes else s[x]) for x in family.covariates]
        if history is not None:
            action, reward = s["last_action"], s["last_reward"]
            if step == 0:
                kept.update(recent=np.zeros((family.actions - 1, rows)), total=np.zeros(rows))
                last = [np.full(rows, np.nan)] * 2
            else:
                taken = action == np.arange(1, family.actions)[:, None]
                kept["recent"] = ACTION_DECAY * kept["recent"] + (1 - ACTION_DECAY) * taken
                kept["total"] += reward - history.action_effects[action] - kept["explained"]
                last = [1.0 * action, reward]
            lines = expand(history.basis, [*columns, s["time"]], rows)
            kept["explained"] = history.state_effects @ lines
            columns += [*last, *kept["recent"], *[1.0 * s["time"]] * history.timed]
            columns.append(kept["total"] / (step + 1))
        if by_tree:
            return fit.estimator.rule().tree.choose(columns)
        allowed = policy.offered[min(step, len(policy.offered) - 1), s["last_action"] + 1]
        chosen = policy.learned.choose(expand(policy.learned.basis, columns, rows), allowed)
        return np.where(policy.has_choice.choose(columns) == 0, chosen, -1)

    return rule
