"""Value iteration on the estimated model, with rewards that an agent has changed.

The transitions seen are laid end to end, so that a sweep has no branch to mispredict. They go in
twos, which halves the additions to Q-values that must wait for one another.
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
    pairs: np.ndarray  # of each two transitions
    successors: np.ndarray  # these two are by transition; a pair's last may have a share of 0
    shares: np.ndarray

    def write_q_values(self, table: ValueTable, counts: CountArrays, backup: Backup) -> None:
        q = table.q.reshape(-1)
        self.rule.write_rewards(self, counts, backup, q)
        _add_next_values(self, backup.discount, backup.values, q)


@kernel(inline=True, vectorise=True)
def _add_next_values(
    estimate: Estimate, discount: float, values: np.ndarray, q: np.ndarray
) -> None:
    successors, shares = estimate.successors, estimate.shares
    for k in range(len(estimate.pairs)):
        later = shares[2 * k] * values[successors[2 * k]]
        later += shares[2 * k + 1] * values[successors[2 * k + 1]]
        q[estimate.pairs[k]] += discount * later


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
    size = counts.visits.size
    room = size + counts.counts.totals[USED]
    by_pair, shares = (rule, np.empty(size), np.empty(size)), np.empty(room)
    pairs, successors = np.empty(room, np.uint32), np.empty(room, np.uint32)
    used = _write(Estimate(*by_pair, pairs, successors, shares), counts, imagined_visits)
    value_iteration(Estimate(*by_pair, pairs[: used // 2], successors, shares), rule.table, counts)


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
            support = counts.support[state, action]
            for k in range(support + support % 2):
                seen, share = min(k, support - 1), each if k < support else 0.0
                estimate.pairs[used >> np.uint64(1)] = pair
                estimate.successors[used] = counts.successors[state, action, seen]
                estimate.shares[used] = counts.tallies[state, action, seen] * share
                used += np.uint64(1)
    return int(used)
