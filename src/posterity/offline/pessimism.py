"""Pessimistic policy iteration, on some of a log's rows.

With y = r + γV(s′), and ȳ and sd a state's mean and spread of y under the behaviour policy,

    Q(s, a) = (Σy + m (ȳ + u)) / (n + m) − c · sd / √n

over the n rows of a pair. So an action needs both an advantage and enough rows to be chosen. u is
the advantage of like pairs, through which a thin state borrows from the others. m comes from an
analysis of variance: the less that actions differ, the more they are shrunk. The values behind the
final choice leave out u and the penalty, which would add up along a path.
"""

from typing import NamedTuple

import numpy as np

from posterity._core.errors import ConvergenceError
from posterity.offline.empirical import Sample, normalised, ratio

LEAST_ROWS = 3  # of the action chosen in a state
PRIOR_ROWS = (10, 30)  # the least and the most that m can be
_PRIOR_ROWS_OF_GROUPS = 300  # which shrink u towards 0
_PESSIMISM = 0.3  # c
_MOST_IMPROVEMENTS = 10_000
_TIE = 1e-9  # of the largest Q


def pessimistic_choices(sample: Sample) -> np.ndarray:
    """`[stage, s]`: the action chosen, or −1 where the rows are too few to choose."""
    learner = _Learner(sample)
    choices = learner.backward() if sample.mdp.horizon else learner.stationary()[None]
    rows = (sample.visits * sample.mdp.allowed)[np.arange(sample.mdp.states), choices]
    return np.where(rows >= LEAST_ROWS, choices, -1)


class _Shrinkage(NamedTuple):
    """`[s, a]`: Q is ȳ, plus `reliance` times the pair's advantage, plus `offset`."""

    reliance: np.ndarray
    offset: np.ndarray


class _Learner:
    def __init__(self, sample: Sample) -> None:
        self.sample, self.mdp = sample, sample.mdp
        self.candidates = (sample.visits > 0) & self.mdp.allowed
        self.candidates[:, -1] = (sample.visits[:, -1] > 0) & ~self.candidates.any(axis=1)
        self.known = self.candidates.any(axis=1) & sample.is_known

    def stationary(self) -> np.ndarray:
        """Policy iteration. An action is kept unless another beats it by more than rounding."""
        behaviour, forced = self.sample.behaviour, self.mdp.forced
        values = self._values(behaviour, 0.0)
        shrinkage, states = self._shrinkage(values), np.arange(self.mdp.states)
        choices = self._first_best(self._q(values, shrinkage))
        for _ in range(_MOST_IMPROVEMENTS):
            reliance, offset = (part[states, choices] for part in shrinkage)
            policy = (1 - reliance[:, None]) * behaviour
            policy[states, choices] += reliance * (1 - forced)
            policy[:, -1] += reliance * forced
            q = self._q(self._values(policy, offset), shrinkage)
            beaten = q[states, choices] < q.max(axis=1) - self._tolerance(q)
            if not beaten.any():
                return self._final(self._q(self._values(policy, 0.0), shrinkage))
            choices = np.where(beaten, self._first_best(q), choices)
        raise ConvergenceError("The policy did not settle. Use a discount further from 1.")

    def backward(self) -> np.ndarray:
        choices = np.empty((self.mdp.horizon, self.mdp.states), np.intp)
        states = np.arange(self.mdp.states)
        best = baseline = np.zeros(self.mdp.states + 1)
        for stage in reversed(range(len(choices))):
            shrinkage = self._shrinkage(baseline)
            q = self._q(best, shrinkage)
            choices[stage] = self._final(q)
            best = self._completed((q - shrinkage.offset)[states, choices[stage]], stage)
            baseline = self._completed(self.sample.state_means(self.sample.means(baseline)), stage)
        return choices

    def _final(self, q: np.ndarray) -> np.ndarray:
        """An action with too few rows gives way to one that has enough, and beats the average."""
        shares = normalised(self.sample.visits * self.candidates)
        average = (shares * np.where(self.candidates, q, 0)).sum(axis=1, keepdims=True)
        is_fit = (q >= average) & (self.sample.visits >= LEAST_ROWS)
        return self._first_best(np.where(is_fit | ~is_fit.any(axis=1, keepdims=True), q, -np.inf))

    def _first_best(self, q: np.ndarray) -> np.ndarray:
        """Among ties, the commonest action."""
        ties = q >= q.max(axis=1, keepdims=True) - self._tolerance(q)
        return np.where(ties, self.sample.visits, -1).argmax(axis=1)

    def _tolerance(self, q: np.ndarray) -> float:
        return _TIE * np.abs(q[np.isfinite(q)]).max(initial=0)

    def _completed(self, values: np.ndarray, stage: int = 0) -> np.ndarray:
        """Where the rows say nothing, assume the worst."""
        worst, _ = self.mdp.value_range(stage)
        return np.append(np.where(self.known, values, worst * ~self.mdp.space.terminal), 0.0)

    def _values(self, policy: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        rewards = (policy * self.sample.rewards).sum(axis=1) + offset
        return self.sample.chain(policy * self.known[:, None]).values(self._completed(rewards))

    def _q(self, values: np.ndarray, shrinkage: _Shrinkage) -> np.ndarray:
        means, forced = self.sample.means(values), self.mdp.forced[:, None]
        baseline = self.sample.state_means(means)[:, None]
        intended = (1 - forced) * means + forced * means[:, -1:]
        shrunk = baseline + shrinkage.reliance * (intended - baseline)
        return np.where(self.candidates, shrunk + shrinkage.offset, -np.inf)

    def _shrinkage(self, values: np.ndarray) -> _Shrinkage:
        sample, is_free = self.sample, 1 - self.mdp.forced[:, None]
        prior_rows = np.clip(sample.prior_rows(values)[1], *PRIOR_ROWS)
        reliance = sample.size / (sample.size + prior_rows)
        shared = self._shared_advantages(sample.means(values), prior_rows * reliance)
        penalty = _PESSIMISM * ratio(self._spread(values)[:, None], np.sqrt(sample.size))
        return _Shrinkage(reliance, is_free * ((1 - reliance) * shared - penalty))

    def _shared_advantages(self, means: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`[s, a]`: u, about its mean among the choices that were made in each state.

        Three groupings of the pairs each explain some of what those before it leave: by how rare
        the action is in its state, since practice may shun what is harmful; by action; and by
        action within the better and the worse states.
        """
        chosen, centres = self.sample.visits * self.mdp.allowed, self.sample.state_means(means)
        shares, weights = normalised(chosen), weights * self.mdp.allowed

        def centred(table: np.ndarray) -> np.ndarray:
            return (table - (shares * table).sum(axis=1, keepdims=True)) * (chosen > 0)

        rarity = np.log2(ratio(1, shares, otherwise=1.0)).astype(int)
        is_better = centres > ratio(chosen.sum(axis=1) @ centres, chosen.sum())
        advantages, shared = centred(means), np.zeros(means.shape)
        actions = np.arange(self.mdp.actions)
        for groups in np.broadcast_arrays(rarity, actions, 2 * actions + is_better[:, None]):
            totals = np.bincount(groups.ravel(), (weights * (advantages - shared)).ravel())
            sizes = np.bincount(groups.ravel(), weights.ravel())
            shared += centred((totals / (sizes + _PRIOR_ROWS_OF_GROUPS))[groups])
        return shared

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """Each state's spread takes one more row, at the spread of all states pooled."""
        squares, rows = self.sample.squares(values), self.sample.visits.sum(axis=1)
        pooled = squares.sum() / max(rows.sum() - np.count_nonzero(rows), 1)
        return np.sqrt((squares + pooled) / np.maximum(rows, 1))
