"""Pessimistic policy iteration, on some of a log's rows.

With y = r + γV(s′), and ȳ and sd a state's mean and spread of y under the behaviour policy,

    Q(s, a) = (Σy + 10 ȳ) / (n + 10) − ½ sd / √n

over the n rows of a pair. So an action needs both an advantage and enough rows to be chosen.
"""

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity.offline.empirical import Chain, EmpiricalMDP, endless_states

_PRIOR_ROWS = 10
_PESSIMISM = 0.5
_MOST_IMPROVEMENTS = 10_000
_TIE = 1e-9  # of the largest Q


def pessimistic_policy(mdp: EmpiricalMDP, rows: np.ndarray) -> np.ndarray:
    """`[stage, s, a]`: true for the action chosen, if the state has one that was tried."""
    training = _Training(mdp, rows)
    choices = training.backward() if mdp.horizon else training.stationary()[None]
    return (choices[..., None] == np.arange(mdp.actions)) & training.candidates


class _Training:
    def __init__(self, mdp: EmpiricalMDP, rows: np.ndarray) -> None:
        self.mdp, steps = mdp, mdp.steps
        weight = rows * mdp.weights
        mass = mdp.by_cell(weight)
        self.cell_reward = _ratio(mdp.by_cell(weight * steps.rewards), mass)
        deviations = steps.rewards - self.cell_reward[mdp.cell]
        self.reward_squares = mdp.by_state(weight * deviations**2)

        totals = mdp.by_pair(mass)
        self.transitions = _ratio(mass, totals.ravel()[mdp.cell_pair])
        self.rewards = mdp.by_pair(self.transitions * self.cell_reward)
        self.visits = mdp.by_pair(mdp.by_cell(rows))
        self.behaviour = _ratio(self.visits, self.visits.sum(axis=1, keepdims=True))
        # Unequal weights are worth fewer rows.
        self.size = _ratio(totals**2, mdp.by_pair(mdp.by_cell(weight**2)))
        self.reliance = self.size / (self.size + _PRIOR_ROWS)

        self.candidates = (self.visits > 0) & steps.space.allowed
        self.known = self.candidates.any(axis=1)
        if mdp.discount == 1 and not mdp.horizon:
            self.known &= ~endless_states(self._chain(self.behaviour).moves)[:-1]
        self.unknown = ~self.known & ~steps.space.terminal

    def stationary(self) -> np.ndarray:
        """Policy iteration. An action is kept unless another beats it by more than rounding."""
        values = self._values(self.behaviour, 0.0)
        penalty = self._penalty(values)
        states, choices = (
            np.arange(self.mdp.states),
            self._first_best(self._q(values, penalty)),
        )
        for _ in range(_MOST_IMPROVEMENTS):
            reliance = self.reliance[states, choices]
            policy = (1 - reliance[:, None]) * self.behaviour
            policy[states, choices] += reliance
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
            baseline = self._completed((self.behaviour * self._means(baseline)).sum(axis=1), stage)
        return choices

    def _first_best(self, q: np.ndarray) -> np.ndarray:
        """Among ties, the commonest action."""
        ties = q >= q.max(axis=1, keepdims=True) - self._tolerance(q)
        return np.where(ties, self.visits, -1).argmax(axis=1)

    def _tolerance(self, q: np.ndarray) -> float:
        return _TIE * np.abs(q[self.candidates]).max(initial=0)

    def _completed(self, values: np.ndarray, stage: int = 0) -> np.ndarray:
        """Where the rows say nothing, assume the worst."""
        worst, _ = self.mdp.value_range(stage)
        return np.append(np.where(self.known, values, worst * self.unknown), 0.0)

    def _chain(self, policy: np.ndarray) -> Chain:
        cells = self.transitions * (policy * self.known[:, None]).ravel()[self.mdp.cell_pair]
        return Chain(self.mdp.state_matrix(cells), self.mdp.discount)

    def _values(self, policy: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
        rewards = (policy * self.rewards).sum(axis=1) - penalty
        return self._chain(policy).values(self._completed(rewards))

    def _means(self, values: np.ndarray) -> np.ndarray:
        later = self.mdp.by_pair(self.transitions * values[self.mdp.cell_outcome])
        return self.rewards + self.mdp.discount * later

    def _q(self, values: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        means = self._means(values)
        baseline = (self.behaviour * means).sum(axis=1, keepdims=True)
        return np.where(
            self.candidates, baseline + self.reliance * (means - baseline) - penalty, -np.inf
        )

    def _penalty(self, values: np.ndarray) -> np.ndarray:
        """Each state's spread takes one more row, at the spread of all states pooled."""
        mdp, rows = self.mdp, self.visits.sum(axis=1)
        baseline = (self.behaviour * self._means(values)).sum(axis=1)
        targets = self.cell_reward + mdp.discount * values[mdp.cell_outcome]
        deviations = targets - baseline[mdp.cell_pair // mdp.actions]
        squares = (self.visits * mdp.by_pair(self.transitions * deviations**2)).sum(axis=1)
        squares += self.reward_squares
        pooled = squares.sum() / max(rows.sum() - np.count_nonzero(rows), 1)
        spread = np.sqrt((squares + pooled) / np.maximum(rows, 1))
        return _PESSIMISM * _ratio(spread[:, None], np.sqrt(self.size))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom > 0)
