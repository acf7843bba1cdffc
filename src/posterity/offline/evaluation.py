"""A policy's value in the chain that its shares of the rows make, and each row's part in it.

With h a row's share, y = r + γV(s′), and ȳ the state's plain mean of y, a row's influence is

    occupancy(s) · h · [y − V(s) + h (y − ȳ)].

The last term restores the spread that a row with a large share hides by pulling V(s) to itself.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from posterity.offline.chain import Chain, endless_states
from posterity.offline.evidence import Evidence
from posterity.offline.shares import Shares


class Valuation(NamedTuple):
    value: float
    unit_influence: np.ndarray  # with that of the unit's starts
    influence: np.ndarray  # [row]
    leverage: np.ndarray  # [row]: the steps of an episode for which the row stands
    surprises: tuple[float, float]  # the lowest and highest y − V(s) of any row
    unknown: np.ndarray  # [s]: the discounted chance of leaving the log's ground there
    occupancy: np.ndarray  # [s]


class _Stage(NamedTuple):
    shares: np.ndarray  # [row]
    unknown: np.ndarray  # [s]: the part of a state that no row stands for
    occupancy: np.ndarray
    values: np.ndarray
    later: np.ndarray


def valuation(evidence: Evidence, shares: Shares) -> Valuation:
    log = evidence.log
    influence, leverage = np.zeros(len(log)), np.zeros(len(log))
    unknown, occupancy = np.zeros(evidence.states), np.zeros(evidence.states)
    lowest = highest = 0.0
    first = None
    for stage in (_stages if evidence.horizon else _stationary)(evidence, shares):
        first = stage.values if first is None else first
        targets = log.reward + evidence.discount * stage.later[log.outcome]
        usual = evidence.by_state(targets) / np.maximum(log.visits.sum(axis=1), 1)
        mean = evidence.by_state(stage.shares * targets) + stage.unknown * usual
        surprise = targets - mean[log.state]
        stands_for = stage.occupancy[log.state] * stage.shares
        influence += stands_for * (surprise + stage.shares * (targets - usual[log.state]))
        leverage += stands_for
        unknown += stage.occupancy[:-1] * stage.unknown
        occupancy += stage.occupancy[:-1]
        lowest, highest = min(lowest, surprise.min()), max(highest, surprise.max())

    assert first is not None
    at_starts = first[log.starts]
    opening_row = np.minimum(log.episode.searchsorted(np.arange(len(at_starts))), len(log) - 1)
    start_terms = (at_starts - at_starts.mean()) / len(at_starts)
    by_unit = np.bincount(evidence.unit, influence, evidence.units)
    by_unit += np.bincount(evidence.unit[opening_row], start_terms, evidence.units)
    value = float(at_starts.mean())
    return Valuation(value, by_unit, influence, leverage, (lowest, highest), unknown, occupancy)


def _stationary(evidence: Evidence, policy: Shares) -> Iterator[_Stage]:
    shares = policy.of_rows(evidence, 0)
    if evidence.discount == 1:
        shares *= ~endless_states(_chain(evidence, shares).moves)[evidence.log.state]
    chain, unknown = _chain(evidence, shares), _unknown(evidence, shares)
    values = chain.values(_rewards(evidence, shares, unknown, 0))
    yield _Stage(shares, unknown, chain.occupancy(np.append(evidence.log.start, 0)), values, values)


def _stages(evidence: Evidence, policy: Shares) -> Iterator[_Stage]:
    """Shares are worked out again on the way forward, since keeping them would take rows × H."""
    log = evidence.log
    values = np.zeros((evidence.horizon + 1, evidence.states + 1))
    for stage in reversed(range(evidence.horizon)):
        shares = policy.of_rows(evidence, stage)
        values[stage] = _rewards(evidence, shares, _unknown(evidence, shares), stage)
        values[stage, :-1] += evidence.discount * evidence.by_state(
            shares * values[stage + 1][log.outcome]
        )
    occupancy = np.append(log.start, 0)
    for stage in range(evidence.horizon):
        shares = policy.of_rows(evidence, stage)
        yield _Stage(shares, _unknown(evidence, shares), occupancy, *values[stage : stage + 2])
        occupancy = np.bincount(log.outcome, shares * occupancy[log.state], len(occupancy))
        occupancy = evidence.discount * occupancy


def _chain(evidence: Evidence, shares: np.ndarray) -> Chain:
    return Chain(evidence.state_matrix(evidence.by_cell(shares)), evidence.discount)


def _unknown(evidence: Evidence, shares: np.ndarray) -> np.ndarray:
    rest = 1 - evidence.by_state(shares)
    return np.where(evidence.log.space.terminal | (rest < 1e-7), 0.0, rest)


def _rewards(evidence: Evidence, shares: np.ndarray, unknown: np.ndarray, stage: int) -> np.ndarray:
    """What is unknown is worth the middle of its range."""
    known = evidence.by_state(shares * evidence.log.reward)
    return np.append(known + unknown * np.mean(evidence.value_range(stage)), 0.0)
