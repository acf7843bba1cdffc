"""Pessimistic policy iteration, on some of a log's rows.

With y = r + γV(s′), and ȳ and sd a state's mean and spread of y under the behaviour policy,

    Q(s, a) = (Σy + 10 ȳ) / (n + 10) − ½ sd / √n

over the n rows of a pair. So an action needs both an advantage and enough rows to be chosen.
"""

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity.offline.empirical import Sample, ratio

LEAST_ROWS = 3  # of the action chosen in a state
_PRIOR_ROWS = 10
_PESSIMISM = 0.5
_MOST_IMPROVEMENTS = 10_000
_TIE = 1e-9  # of the largest Q


def pessimistic_choices(sample: Sample) -> np.ndarray:
    """`[stage, s]`: the action chosen, or −1 where the rows are too few to choose."""
    learner = _Learner(sample)
    choices = learner.backward() if sample.mdp.horizon else learner.stationary()[None]
    rows = (sample.visits * sample.mdp.allowed)[np.arange(sample.mdp.states), choices]
    return np.where(rows >= LEAST_ROWS, choices, -1)


class _Learner:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.mdp = sample, sample.mdp
        self.reliance = sample.size / (sample.size + _PRIOR_ROWS)
        self.candidates = (sample.visits > 0) & self.mdp.allowed
        self.candidates[:, -1] = (sample.visits[:, -1] > 0) & ~self.candidates.any(axis=1)
        self.known = self.candidates.any(axis=1) & sample.is_known

    def stationary(self) -> np.ndarray:
        """Policy iteration. An action is kept unless another beats it by more than rounding."""
        behaviour, forced = self.sample.behaviour, self.mdp.forced
        values = self._values(behaviour, 0.0)
        penalty, states = self._penalty(values), np.arange(self.mdp.states)
        choices = self._first_best(self._q(values, penalty))
        for _ in range(_MOST_IMPROVEMENTS):
            reliance = self.reliance[states, choices]
            policy = (1 - reliance[:, None]) * behaviour
            policy[states, choices] += reliance * (1 - forced)
            policy[:, -1] += reliance * forced
            q = self._q(self._values(policy, penalty[states, choices]), penalty)
            beaten = q[states, choices] < q.max(axis=1) - self._tolerance(q)
            if not beaten.any():
                return choices
            choices = np.where(beaten, self._first_best(q), choices)
        raise ConvergenceError("The policy did not settle. Use a discount further from 1.")

    def backward(self) -> np.ndarray:
        choices = np.empty((self.mdp.horizon, self.mdp.states), np.intp)
        best = baseline = np.zeros(self.mdp.states + 1)
        for stage in reversed(range(len(choices))):
            q = self._q(best, self._penalty(baseline))
            choices[stage] = self._first_best(q)
            best = self._completed(q.max(axis=1), stage)
            baseline = self._completed(self.sample.state_means(self.sample.means(baseline)), stage)
        return choices

    def _first_best(self, q: np.ndarray) -> np.ndarray:
        """Among ties, the commonest action."""
        ties = q >= q.max(axis=1, keepdims=True) - self._tolerance(q)
        return np.where(ties, self.sample.visits, -1).argmax(axis=1)

    def _tolerance(self, q: np.ndarray) -> float:
        return _TIE * np.abs(q[self.candidates]).max(initial=0)

    def _completed(self, values: np.ndarray, stage: int = 0) -> np.ndarray:
        """Where the rows say nothing, assume the worst."""
        worst, _ = self.mdp.value_range(stage)
        return np.append(np.where(self.known, values, worst * ~self.mdp.space.terminal), 0.0)

    def _values(self, policy: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
        rewards = (policy * self.sample.rewards).sum(axis=1) - penalty
        return self.sample.chain(policy * self.known[:, None]).values(self._completed(rewards))

    def _q(self, values: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        means, forced = self.sample.means(values), self.mdp.forced[:, None]
        baseline = self.sample.state_means(means)[:, None]
        intended = (1 - forced) * means + forced * means[:, -1:]
        shrunk = baseline + self.reliance * (intended - baseline)
        return np.where(self.candidates, shrunk - penalty, -np.inf)

    def _penalty(self, values: np.ndarray) -> np.ndarray:
        """Each state's spread takes one more row, at the spread of all states pooled."""
        squares, rows = self.sample.squares(values), self.sample.visits.sum(axis=1)
        pooled = squares.sum() / max(rows.sum() - np.count_nonzero(rows), 1)
        spread = np.sqrt((squares + pooled) / np.maximum(rows, 1)) * (1 - self.mdp.forced)
        return _PESSIMISM * ratio(spread[:, None], np.sqrt(self.sample.size))
