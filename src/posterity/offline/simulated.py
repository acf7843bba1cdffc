"""Logs simulated from known models: an example, and a way to check `fit` against the truth."""

from typing import TYPE_CHECKING, Any

import numpy as np

from posterity._core.errors import whole_number
from posterity._core.randomness import generator
from posterity.mdp.finite import MDP
from posterity.mdp.policies import policy_probabilities

if TYPE_CHECKING:
    import pandas as pd


def simulate_log(mdp: MDP, policy: Any, subjects: int, steps: int, rng: Any = 0) -> "pd.DataFrame":
    """Follow each subject for `steps` steps or until a terminal state, under one fixed policy.

    The columns are subject, time, state, action, reward, next_state and terminated.
    """
    import pandas as pd

    subjects, steps = whole_number("subjects", subjects), whole_number("steps", steps)
    rng, actions = generator(rng), len(mdp.actions)
    choices = policy_probabilities(policy, mdp.space)[0].cumsum(axis=1)
    matrix, means = mdp.outcomes()
    passed = np.append(0, matrix.data.cumsum())
    subject, state = np.arange(subjects), rng.choice(len(mdp.states), subjects, p=mdp.start)
    batches = []
    for time in range(steps):
        action = (rng.random((len(state), 1)) * choices[state, -1:] < choices[state]).argmax(axis=1)
        first, stop = (matrix.indptr[state * actions + action + end] for end in (0, 1))
        entry = passed.searchsorted(passed[first] + rng.random(len(state)), "right") - 1
        entry = np.minimum(entry, stop - 1)
        after = matrix.indices[entry]
        batches.append((subject, np.full(len(state), time), state, action, means[entry], after))
        subject, state = subject[~mdp.terminal[after]], after[~mdp.terminal[after]]
        if not len(state):
            break
    subject, times, state, action, reward, after = map(np.concatenate, zip(*batches, strict=True))
    if mdp.is_bernoulli:
        low, high = mdp.reward_range
        reward = np.where(rng.random(len(reward)) * (high - low) < reward - low, high, low)
    elif mdp.reward_noise is not None:
        reward = rng.normal(reward, mdp.reward_noise[state, action])
    names, deeds = (pd.Series(list(labels)).to_numpy() for labels in (mdp.states, mdp.actions))
    columns = {"subject": subject, "time": times, "state": names[state], "action": deeds[action]}
    columns |= {"reward": reward, "next_state": names[after], "terminated": mdp.terminal[after]}
    return pd.DataFrame(columns).sort_values(["subject", "time"], ignore_index=True)


def example_clinic() -> tuple[MDP, np.ndarray]:
    """An invented clinic, and its habits. The reward is 1 for a month free of symptoms."""
    transitions = [
        [[0.80, 0.17, 0.03, 0.00], [0.84, 0.14, 0.02, 0.00], [0.85, 0.13, 0.02, 0.00]],
        [[0.20, 0.50, 0.25, 0.05], [0.50, 0.38, 0.10, 0.02], [0.42, 0.42, 0.13, 0.03]],
        [[0.05, 0.15, 0.55, 0.25], [0.08, 0.27, 0.50, 0.15], [0.25, 0.40, 0.28, 0.07]],
        [[0.00, 0.05, 0.15, 0.80], [0.00, 0.07, 0.20, 0.73], [0.05, 0.20, 0.40, 0.35]],
    ]
    rewards = [[0.95, 0.88, 0.70], [0.70, 0.68, 0.55], [0.40, 0.40, 0.35], [0.10, 0.10, 0.12]]
    habits = [[0.7, 0.2, 0.1], [0.6, 0.25, 0.15], [0.3, 0.45, 0.25], [0.15, 0.25, 0.6]]
    mdp = MDP(
        transitions,
        rewards,
        [0.3, 0.35, 0.25, 0.1],
        states=["well", "mild", "moderate", "severe"],
        actions=["wait", "coach", "medicate"],
        reward_noise="bernoulli",
    )
    return mdp, np.array(habits)


def example_log() -> "pd.DataFrame":
    """A simulated year of monthly visits by 400 patients of an invented clinic."""
    log = simulate_log(*example_clinic(), subjects=400, steps=12)
    log["subject"] = [f"simulated-{subject + 1}" for subject in log["subject"]]
    return log.drop(columns=["next_state", "terminated"])
