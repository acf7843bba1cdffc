"""A cautious policy from some of a log's rows.

With y = r + γV(s′), and ȳ and sd a state's mean and spread of y under current practice,

    Q(s, a) = (Σy + 10 ȳ) / (n + 10) − ½ sd / √n

over the n rows of a pair. So an action needs both an advantage and enough rows to be chosen.
"""

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity.offline.chain import Chain, endless_states
from posterity.offline.evidence import Evidence

_PRIOR_ROWS = 10
_CAUTION = 0.5
_MOST_IMPROVEMENTS = 10_000
_TIE = 1e-9  # of the largest Q


def learn(evidence: Evidence, rows: np.ndarray) -> np.ndarray:
    """`[stage, s, a]`: true for the action chosen, if the state has one that was tried."""
    sample = _Sample(evidence, rows)
    choices = sample.backward() if evidence.horizon else sample.stationary()[None]
    return (choices[..., None] == np.arange(evidence.actions)) & sample.candidates


class _Sample:
    def __init__(self, evidence: Evidence, rows: np.ndarray) -> None:
        self.evidence, log = evidence, evidence.log
        weight = rows * log.weight
        mass = evidence.by_cell(weight)
        self.cell_reward = _ratio(evidence.by_cell(weight * log.reward), mass)
        deviations = log.reward - self.cell_reward[evidence.cell]
        self.reward_squares = evidence.by_state(weight * deviations**2)

        totals = evidence.by_pair(mass)
        self.chances = _ratio(mass, totals.ravel()[evidence.cell_pair])
        self.rewards = evidence.by_pair(self.chances * self.cell_reward)
        self.visits = evidence.by_pair(evidence.by_cell(rows))
        self.practice = _ratio(self.visits, self.visits.sum(axis=1, keepdims=True))
        # Unequal weights are worth fewer rows.
        self.size = _ratio(totals**2, evidence.by_pair(evidence.by_cell(weight**2)))
        self.trust = self.size / (self.size + _PRIOR_ROWS)

        self.candidates = (self.visits > 0) & log.space.allowed
        self.known = self.candidates.any(axis=1)
        if evidence.discount == 1 and not evidence.horizon:
            self.known &= ~endless_states(self._chain(self.practice).moves)[:-1]
        self.unknown = ~self.known & ~log.space.terminal

    def stationary(self) -> np.ndarray:
        """Policy iteration. An action is kept unless another beats it by more than rounding."""
        values = self._values(self.practice, 0.0)
        penalty = self._penalty(values)
        states, choices = (
            np.arange(self.evidence.states),
            self._first_best(self._q(values, penalty)),
        )
        for _ in range(_MOST_IMPROVEMENTS):
            trust = self.trust[states, choices]
            shares = (1 - trust[:, None]) * self.practice
            shares[states, choices] += trust
            q = self._q(self._values(shares, penalty[states, choices]), penalty)
            beaten = q[states, choices] < q.max(axis=1) - self._tolerance(q)
            if not beaten.any():
                return choices
            choices = np.where(beaten, self._first_best(q), choices)
        raise ConvergenceError("The policy did not settle. Use a discount further from 1.")

    def backward(self) -> np.ndarray:
        choices = np.empty((self.evidence.horizon, self.evidence.states), np.intp)
        best = usual = np.zeros(self.evidence.states + 1)
        for stage in reversed(range(len(choices))):
            q = self._q(best, self._penalty(usual))
            choices[stage] = self._first_best(q)
            best = self._completed(q.max(axis=1), stage)
            usual = self._completed((self.practice * self._means(usual)).sum(axis=1), stage)
        return choices

    def _first_best(self, q: np.ndarray) -> np.ndarray:
        """Among ties, the commonest action."""
        ties = q >= q.max(axis=1, keepdims=True) - self._tolerance(q)
        return np.where(ties, self.visits, -1).argmax(axis=1)

    def _tolerance(self, q: np.ndarray) -> float:
        return _TIE * np.abs(q[self.candidates]).max(initial=0)

    def _completed(self, values: np.ndarray, stage: int = 0) -> np.ndarray:
        """Where the rows say nothing, assume the worst."""
        worst, _ = self.evidence.value_range(stage)
        return np.append(np.where(self.known, values, worst * self.unknown), 0.0)

    def _chain(self, shares: np.ndarray) -> Chain:
        cells = self.chances * (shares * self.known[:, None]).ravel()[self.evidence.cell_pair]
        return Chain(self.evidence.state_matrix(cells), self.evidence.discount)

    def _values(self, shares: np.ndarray, penalty: np.ndarray | float) -> np.ndarray:
        rewards = (shares * self.rewards).sum(axis=1) - penalty
        return self._chain(shares).values(self._completed(rewards))

    def _means(self, values: np.ndarray) -> np.ndarray:
        later = self.evidence.by_pair(self.chances * values[self.evidence.cell_outcome])
        return self.rewards + self.evidence.discount * later

    def _q(self, values: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        means = self._means(values)
        usual = (self.practice * means).sum(axis=1, keepdims=True)
        return np.where(self.candidates, usual + self.trust * (means - usual) - penalty, -np.inf)

    def _penalty(self, values: np.ndarray) -> np.ndarray:
        """Each state's spread takes one more row, at the spread of all states pooled."""
        evidence, rows = self.evidence, self.visits.sum(axis=1)
        usual = (self.practice * self._means(values)).sum(axis=1)
        targets = self.cell_reward + evidence.discount * values[evidence.cell_outcome]
        deviations = targets - usual[evidence.cell_pair // evidence.actions]
        squares = (self.visits * evidence.by_pair(self.chances * deviations**2)).sum(axis=1)
        squares += self.reward_squares
        pooled = squares.sum() / max(rows.sum() - np.count_nonzero(rows), 1)
        spread = np.sqrt((squares + pooled) / np.maximum(rows, 1))
        return _CAUTION * _ratio(spread[:, None], np.sqrt(self.size))


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """0 where there is nothing to divide by."""
    return np.divide(top, bottom, out=np.zeros(np.broadcast(top, bottom).shape), where=bottom > 0)
