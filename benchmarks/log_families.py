"""Kinds of log whose truth is known, for `calibration.py` and the tests."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

import posterity as po
from posterity.environments.published import icu_sepsis_assets

DISCOUNTED = po.Discounted(0.9)


class Case(NamedTuple):
    log: pd.DataFrame
    mdp: po.MDP
    practice: np.ndarray
    objective: Any
    options: dict[str, Any]


def random_case(
    rng: np.random.Generator,
    states: int = 8,
    actions: int = 3,
    subjects: int = 200,
    steps: int = 30,
    *,
    effect: float = 1.0,
    skew: float = 5.0,
    objective: Any = DISCOUNTED,
    rare_loss: bool = False,
    ending: float = 0.0,
    on_arrival: bool = False,
    missing: float = 0.0,
) -> Case:
    """`effect` scales the differences between actions. A small `skew` makes practice lopsided."""

    def by_action(draws: np.ndarray) -> np.ndarray:
        return (1 - effect) * draws[:, :1] + effect * draws

    transitions = by_action(rng.dirichlet(np.full(states, 0.5), (states, actions)))
    rewards, noise = by_action(rng.random((states, actions))), 0.5
    if rare_loss:  # one step in 100 loses 100
        rewards, noise = 0.02 * rewards, "bernoulli"
    if on_arrival:
        rewards, noise = np.broadcast_to(rng.random(states), transitions.shape), None
    if ending:
        transitions = (1 - ending) * transitions + ending * np.eye(states)[-1]
    terminal = [states - 1] if ending else []
    start = np.arange(states) < (1 if subjects < 10 else states - len(terminal))
    space = {"start": start / start.sum(), "terminal": terminal}
    mdp = po.MDP(transitions, rewards, reward_noise=noise, **space)
    practice = rng.dirichlet(np.full(actions, skew), states)
    log = po.simulate_log(mdp, practice, subjects, steps, rng)
    if rare_loss:
        log["reward"] = 1 - 100 * log["reward"]
        mdp = po.MDP(transitions, 1 - 100 * rewards, **space)
    if missing:
        log = log[(rng.random(len(log)) > missing) | (log["time"] == 0)].drop(columns="next_state")
    return Case(log, mdp, practice, objective, {"terminal_states": terminal})


def adaptive_case(rng: np.random.Generator, effect: float) -> Case:
    """Thompson sampling on the step's reward, with a floor of 5%, and logged probabilities."""
    subjects, steps = 100, 30
    mdp = random_case(rng, 5, 2, steps=1, effect=effect).mdp
    sums, counts, days = np.zeros((5, 2)), np.zeros((5, 2)), []
    state = rng.choice(5, subjects, p=mdp.start)
    for time in range(steps):
        draws = rng.normal(sums / (counts + 1), 0.5 / np.sqrt(counts + 1), (200, 5, 2))
        second = draws.argmax(axis=2).mean(axis=0).clip(0.05, 0.95)[state]
        action = (rng.random(subjects) < second).astype(int)
        reward = rng.normal(mdp.mean_rewards[state, action], 0.5)
        after = (rng.random((subjects, 1)) < mdp.transitions[state, action].cumsum(axis=1)).argmax(
            1
        )
        day = {"subject": range(subjects), "time": time, "state": state, "action": action}
        day |= {"reward": reward, "next_state": after, "terminated": False}
        days.append(pd.DataFrame(day | {"probability": np.where(action, second, 1 - second)}))
        np.add.at(sums, (state, action), reward)
        np.add.at(counts, (state, action), 1)
        state = after
    return Case(pd.concat(days), mdp, counts / counts.sum(axis=1, keepdims=True), DISCOUNTED, {})


def trial_case(
    rng: np.random.Generator, states: int, actions: int, rows: int, **options: Any
) -> Case:
    """One decision for each subject. By default no action matters."""
    options = {"effect": 0, "objective": po.Horizon(1)} | options
    return random_case(rng, states, actions, rows, 1, **options)


def heavy_tailed_case(rng: np.random.Generator) -> Case:
    """Unequal arms, and log-normal losses with a mean of 0."""
    case = trial_case(rng, 3, 3, 900, skew=1.0)
    case.log["reward"] -= rng.lognormal(0, 1.2, len(case.log)) - np.exp(0.72)
    return case


def differing_subjects_case(rng: np.random.Generator) -> Case:
    """Each subject has a level of reward and, apart from it, a habit."""
    case = random_case(rng, 4, 2, 40, 25, effect=0)
    subject, habits = case.log["subject"].to_numpy(), rng.uniform(0.1, 0.9, 40)
    case.log["reward"] += rng.normal(size=40)[subject]
    case.log["action"] = 1 * (rng.random(len(subject)) < habits[subject])
    return case


def stratified_case(rng: np.random.Generator) -> Case:
    """The frail, whom the state does not mark, are treated less and do worse."""
    case, is_frail = trial_case(rng, 20, 2, 1000), rng.random(1000) < 0.5
    chance = np.where(is_frail, 0.2, 0.8)
    is_treated = rng.random(1000) < chance
    case.log["reward"] += 0.5 - is_frail
    case.log["action"] = 1 * is_treated
    case.log["probability"] = np.where(is_treated, chance, 1 - chance)
    return case


def lost_outcomes_case(rng: np.random.Generator) -> Case:
    """One arm loses a third of its worse outcomes, which biases its mean."""
    case = trial_case(rng, 2, 2, 1000)
    is_poor = case.log["reward"] < case.log["reward"].median()
    case.log.loc[is_poor & (case.log["action"] == 1) & (rng.random(1000) < 1 / 3), "reward"] = None
    return case


def dropout_case(rng: np.random.Generator) -> Case:
    """Subjects leave after 15% of one action's steps, and 3% of the other's."""
    case = random_case(rng, 4, 2, 400, 4, effect=0, objective=po.Horizon(4))
    leaves = rng.random(len(case.log)) < np.where(case.log["action"], 0.15, 0.03)
    log = case.log.assign(reward=case.log["reward"].mask(leaves))
    has_left = pd.Series(leaves, log.index).groupby(log["subject"]).cumsum() > leaves
    return case._replace(log=log[~has_left])


def two_stage_case(rng: np.random.Generator, effect: float) -> Case:
    """All start in state 0. The outcome follows a second choice, in state 1 or 2."""
    transitions, rewards = np.zeros((4, 2, 4)), np.zeros((4, 2))
    response = 0.4 + effect * rng.uniform(-0.3, 0.3, 2)
    transitions[0, :, 1], transitions[0, :, 2], transitions[1:, :, 3] = response, 1 - response, 1
    rewards[1:3] = [[1], [0]] + effect * rng.normal(size=(2, 2))
    mdp = po.MDP(transitions, rewards, np.eye(4)[0], terminal=[3], reward_noise=1.0)
    practice = np.full((4, 2), 0.5)
    log = po.simulate_log(mdp, practice, 400, 2, rng)
    return Case(log, mdp, practice, po.Horizon(2), {"terminal_states": [3]})


@cache
def icu_model(variant: str = "plain") -> tuple[po.MDP, np.ndarray]:
    """The model and the clinicians' policy. State 713 is death, and 714 survival."""
    arrays = np.load(icu_sepsis_assets() / "dynamics.npz")
    transitions, practice = arrays["tx_mat"], arrays["expert_policy"]
    if variant == "harmful":  # the rows that its authors filled with averages gain a 10% risk
        lines = (icu_sepsis_assets() / "admissible_actions.txt").read_text().splitlines()[1:]
        filled = np.ones((716, 25), bool)
        for state, line in enumerate(lines):
            filled[state, list(map(int, line.split()))] = False
        transitions[filled] = 0.9 * transitions[filled] + 0.1 * np.eye(716)[713]
    if variant == "null":
        transitions = np.einsum("sa,sat->st", practice, transitions)[:, None].repeat(25, axis=1)
    matrix = sparse.csr_array(transitions.reshape(-1, 716))
    rewards = sparse.csr_array(matrix.astype(bool) * (np.arange(716) == 714), dtype=float)
    return po.MDP(matrix, rewards, arrays["d_0"], terminal=[713, 714, 715]), practice


def icu_case(rng: np.random.Generator, stays: int, variant: str = "plain") -> Case:
    mdp, practice = icu_model(variant)
    log = po.simulate_log(mdp, practice, stays, 10_000, rng)
    return Case(log, mdp, practice, po.UntilTerminal(), {"terminal_states": [713, 714]})


def _random(*sizes: int, **options: Any) -> Callable[[np.random.Generator], Case]:
    return lambda rng: random_case(rng, *sizes, **options)


FAMILIES: dict[str, Callable[[np.random.Generator], Case]] = {
    "8 × 3, 200 subjects × 30 steps": _random(),
    "8 × 3, weak effects": _random(effect=0.15),
    "8 × 3, no action matters": _random(effect=0),
    "8 × 3, 15 subjects × 20 steps": _random(8, 3, 15, 20),
    "8 × 3, one trajectory of 2,000": _random(8, 3, 1, 2000),
    "8 × 3, one trajectory, no action matters": _random(8, 3, 1, 2000, effect=0),
    "8 × 3, rewards set by the next state": _random(on_arrival=True, effect=0.3),
    "8 × 3, a fifth of visits missed": _random(missing=0.2),
    "8 × 3, horizon 5": _random(8, 3, 300, 5, objective=po.Horizon(5)),
    "8 × 3, horizon 5, no action matters": _random(8, 3, 300, 5, objective=po.Horizon(5), effect=0),
    "8 × 3, one-step episodes": _random(8, 3, 500, 1, objective=po.Horizon(1)),
    "8 × 3, until terminal, censored": _random(
        8, 3, 300, 6, objective=po.UntilTerminal(), ending=0.05
    ),
    "8 × 3, a loss in 100 steps, 1,000 rows": _random(8, 3, 50, 20, rare_loss=True),
    "30 × 4, 100 × 20, lopsided practice": _random(30, 4, 100, 20, skew=0.5),
    "30 × 4, lopsided, no action matters": _random(30, 4, 100, 20, skew=0.5, effect=0),
    "5 × 2, adaptive": partial(adaptive_case, effect=1),
    "5 × 2, adaptive, no action matters": partial(adaptive_case, effect=0),
    "1 × 2 trial, no action matters": lambda rng: trial_case(rng, 1, 2, 400),
    "1 × 4 trial, no action matters": lambda rng: trial_case(rng, 1, 4, 800),
    "300 × 2 trial, 10 rows a state, no action matters": lambda rng: trial_case(rng, 300, 2, 3000),
    "3 × 3 trial, unequal arms, heavy tails, no action matters": heavy_tailed_case,
    "20 × 2 trial, hidden strata, no action matters": stratified_case,
    "2 × 2 trial, one arm hides failures, no action matters": lost_outcomes_case,
    "4 × 2, subjects differ, no action matters": differing_subjects_case,
    "4 × 2, unequal dropout, no action matters": dropout_case,
    "3 × 2, two stages": partial(two_stage_case, effect=0.3),
    "3 × 2, two stages, no action matters": partial(two_stage_case, effect=0),
    "ICU-Sepsis, 1,000 stays": partial(icu_case, stays=1000),
    "ICU-Sepsis, 10,000 stays": partial(icu_case, stays=10_000),
    "ICU-Sepsis, untried actions harmful": partial(icu_case, stays=10_000, variant="harmful"),
    "ICU-Sepsis, no action matters": partial(icu_case, stays=10_000, variant="null"),
}
