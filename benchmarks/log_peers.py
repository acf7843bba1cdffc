"""Untuned peers: fitted Q-learning with linear models or forests, and econml's policy forest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from log_suite import Array, Family, State
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge

Rule = Callable[[State], Array]
SWEEPS = 12  # of fitted Q-iteration, where there are too many stages for a model each
FOREST = {"n_estimators": 40, "min_samples_leaf": 20, "max_features": 0.5, "random_state": 0}


def encode(family: Family, states: Array, steps: Array) -> Array:
    numbers, codes = np.split(states, [len(family.numeric)], axis=1)
    counts = family.levels.values()
    levels = [code[:, None] == np.arange(n) for code, n in zip(codes.T, counts, strict=True)]
    time = steps[:, None] * (family.discount is None) / family.steps
    return np.hstack([np.nan_to_num(numbers), np.isnan(numbers), *levels, time])


def logged(family: Family, frame: pd.DataFrame) -> Array:
    columns = [frame[name] for name in family.numeric]
    columns += [frame[name].cat.codes for name in family.levels]
    return encode(family, np.array(columns, float).T, frame["time"].to_numpy())


def observed(family: Family, s: State) -> Array:
    return encode(family, np.array([s[name] for name in family.covariates], float).T, s["time"])


def q_learning(family: Family, frame: pd.DataFrame, make: Callable[[], Any]) -> Rule:
    """A model for each action: by backward induction over a few stages, else by Q-iteration."""
    x, after = logged(family, frame), np.roll(logged(family, frame), -1, axis=0)
    allowed_after = np.roll(family.allowed(frame), -1, axis=0)
    actions, rewards, steps, ends = (
        frame[name].to_numpy() for name in ("action", "reward", "time", "terminated")
    )
    is_step = ends | (frame["subject"].diff(-1) == 0).to_numpy()

    def fit(rows: Array, target: Array) -> list[Any]:
        taken = [rows & (actions == action) for action in range(family.actions)]
        return [make().fit(x[t], target[t]) if t.any() else None for t in taken]

    def q(models: list[Any], x: Array, allowed: Array) -> Array:
        values = [np.full(len(x), -1e9) if m is None else m.predict(x) for m in models]
        return np.where(allowed, np.array(values).T, -np.inf)

    staged = family.discount is None and family.steps <= 10
    discount = 1.0 if staged else family.discount or 0.9
    fits: list[list[Any]] = []
    for sweep in range(family.steps if staged else SWEEPS):
        rows = steps == family.steps - 1 - sweep if staged else is_step
        target, going = rewards.copy(), rows & ~ends
        if fits:
            target[going] += discount * q(fits[0], after[going], allowed_after[going]).max(axis=1)
        fits.insert(0, fit(rows, target))

    def rule(s: State) -> Array:
        models = fits[s["time"][0] if staged else 0]
        return q(models, observed(family, s), family.allowed(s)).argmax(axis=1)

    return rule


def linear_q(family: Family, frame: pd.DataFrame) -> Rule:
    return q_learning(family, frame, Ridge)


def forest_q(family: Family, frame: pd.DataFrame) -> Rule:
    return q_learning(family, frame, lambda: RandomForestRegressor(**FOREST))


def policy_forest(family: Family, frame: pd.DataFrame) -> Rule | None:
    """econml's doubly robust policy forest, which is for one step only."""
    if family.steps > 1:
        return None
    from econml.policy import DRPolicyForest

    forest = DRPolicyForest(
        model_regression=RandomForestRegressor(**FOREST),
        model_propensity=RandomForestClassifier(**FOREST),
        min_propensity=0.02,
        n_jobs=1,
        random_state=0,
    )
    forest.fit(frame["reward"].to_numpy(), frame["action"].to_numpy(), X=logged(family, frame))
    return lambda s: forest.predict(observed(family, s))


PEERS = {"linear Q": linear_q, "forest Q": forest_q, "econml": policy_forest}
