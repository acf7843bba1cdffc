"""Value iteration on the estimated model, with rewards that an agent has changed.

The transitions seen are laid end to end, so that a sweep has no branch to mispredict.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from posterity._core.jit import compiled_protocol, kernel
from posterity.agents.baselines.shared import Backup, ValueTable, first_untried, value_iteration
from posterity.agents.tabular import CountArrays
from posterity.posteriors.counts import USED


class Estimate(NamedTuple):
    """Pairs are numbered as in `ValueTable.q`."""

    rule: Any  # ChangedRewards
    rewards: np.ndarray  # [pair]: the mean; ∞ if it is untried, and −∞ if it cannot be best
    roots: np.ndarray  # [pair]: 1/√(visits + imagined visits)
    pairs: np.ndarray  # these three are by transition
    successors: np.ndarray
    shares: np.ndarray

    def write_q_values(self, table: ValueTable, counts: CountArrays, backup: Backup) -> None:
        q = table.q.reshape(-1)
        self.rule.write_rewards(self, counts, backup, q)
        for k in range(len(self.pairs)):
            q[self.pairs[k]] += backup.discount * self.shares[k] * backup.values[self.successors[k]]


@compiled_protocol
class ChangedRewards(Protocol):
    @property
    def table(self) -> ValueTable: ...

    def write_rewards(
        self, estimate: Estimate, counts: CountArrays, backup: Backup, rewards: np.ndarray
    ) -> None:
        """Write each pair's reward for one sweep."""


@kernel(allocates=True)
def plan_on_estimate(rule: ChangedRewards, counts: CountArrays, imagined_visits: float) -> None:
    size, room = counts.visits.size, counts.counts.totals[USED]
    by_pair, shares = (rule, np.empty(size), np.empty(size)), np.empty(room)
    pairs, successors = np.empty(room, np.uint32), np.empty(room, np.uint32)
    used = _write(Estimate(*by_pair, pairs, successors, shares), counts, imagined_visits)
    value_iteration(Estimate(*by_pair, pairs[:used], successors, shares), rule.table, counts)


@kernel
def _write(estimate: Estimate, counts: CountArrays, imagined_visits: float) -> int:
    """Return the number of transitions. A state with an untried action needs none."""
    (states, actions), used = counts.visits.shape, np.uint64(0)
    for state in range(states):
        untried = first_untried(counts, state)
        for action in range(actions):
            pair, visits = np.uint64(action * states + state), counts.visits[state, action]
            if untried >= 0 or not counts.allowed[state, action]:
                estimate.rewards[pair] = np.inf if action == untried else -np.inf
                estimate.roots[pair] = 0.0
                continue
            estimate.rewards[pair] = counts.rewards[state, action]
            estimate.roots[pair], each = 1 / math.sqrt(visits + imagined_visits), 1 / visits
            for k in range(counts.support[state, action]):
                estimate.pairs[used] = pair
                estimate.successors[used] = counts.successors[state, action, k]
                estimate.shares[used] = counts.tallies[state, action, k] * each
                used += np.uint64(1)
    return int(used)
