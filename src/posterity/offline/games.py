"""`fit_game`: from a log of joint actions to the posterior of a game's equilibrium."""

import dataclasses
from typing import Any

import numpy as np

from posterity._core.errors import InputError
from posterity.inference.games import infer_game
from posterity.inference.result import Inference
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import GameReading
from posterity.mdp.game import game_objective, kind_of
from posterity.mdp.objectives import Objective, horizon_of
from posterity.mdp.task import Task, checked_ranges
from posterity.offline.log import Log
from posterity.posteriors.priors import posterior_of
from posterity.posteriors.rewards import Beta, NormalGamma
from posterity.posteriors.tabular import TabularPrior


def fit_game(
    log: Any,
    objective: Objective | None = None,
    *,
    action: Any = None,
    reward: Any = None,
    rewards: Any = None,
    reward_range: Any = None,
    kind: str | None = None,
    prior: TabularPrior | None = None,
    policies: Any = None,
    draws: int = 1000,
    seed: int = 0,
    progress: bool | None = None,
    **reading: Any,
) -> Inference:
    """Read a log, and give its posterior to `infer_game`. Values are from where its episodes began.

    Args:
        log: a CSV, TSV or Parquet file, or a pandas or Polars frame.
        action, reward: the players' columns, as a list or a dict by player. By default they are
            those named action_NAME and reward_NAME.
        rewards, reward_range, kind, prior: as for `Posterior`. By default, the logged rewards
            show the range and the kind. With known `rewards`, the log needs none.
        reading: as for `fit`, with `actions` and `allowed` given for each player. Arrays follow
            the order of `states` and `actions`, which by default are sorted.
    """
    from posterity.offline.fit import check_reading_options

    check_reading_options("fit_game", reading)
    goal = game_objective(objective)
    are_learned = rewards is None or isinstance(rewards, str | Beta | NormalGamma)
    reading = {"state": "state", "actions": None, "allowed": None} | reading
    how = GameReading.of(log, are_learned, action=action, reward=reward, **reading)
    data = read_log(log, how, horizon_of(goal))
    steps, joint = data.trajectories, Log.of(data)
    space, earned = steps.space, steps.rewards
    if (barred := ~space.allowed.ravel()[steps.pairs]).any():
        pair = space.name_pair(steps.pairs[barred][0])
        raise InputError(f"The log holds {pair}, which is not allowed. Allow it, or drop its rows.")
    if are_learned:
        kind = kind or kind_of(earned.T, can_end=True)
        reward_range = list(map(_range, earned.T)) if reward_range is None else reward_range
    ranges = checked_ranges(reward_range, space)
    posterior = posterior_of(
        Task(space, None, ranges, start=joint.start, game_kind=kind), prior, rewards
    )
    posterior.add(data.allowed_steps())
    found = infer_game(
        posterior, goal, policies=policies, draws=draws, seed=seed, progress=progress
    )
    return dataclasses.replace(found, rows=joint.account.to_dict())


def _range(rewards: np.ndarray) -> tuple[float, float]:
    low, high = float(rewards.min()), float(rewards.max())
    return (low, high) if low < high else (low - (abs(low) or 1) / 2, high + (abs(low) or 1) / 2)
