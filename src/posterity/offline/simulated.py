"""The example log, simulated from an invented clinic."""

from typing import TYPE_CHECKING

import numpy as np

from posterity.mdp.finite import MDP
from posterity.mdp.paths import simulate_log

if TYPE_CHECKING:
    import pandas as pd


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
