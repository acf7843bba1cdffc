"""Approximate solutions of a Markov chain's equations, by aggregation (Notay 2010, 2012).

A Gauss–Seidel sweep removes the error that differs between neighbouring states, and leaves the
error that they share. That is found from a smaller chain, whose states are groups of neighbours,
and which is solved in the same way. So the work hardly depends on how slowly the chain mixes.
"""

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError
from posterity._core.jit import kernel
from posterity._core.loops import fill
from posterity.mdp.tabular import empty_rows
from posterity.solvers.large.iterative import Chain, GaussSeidel, Krylov, Preconditioner

_STRONG = 0.25  # of a state's likeliest move
_MOSTLY_LEAKS = 0.8  # sweeps alone solve such a state, so it joins no group
_OCCUPANCY_SWEEPS, _DAMPING = 4, 0.9
_SMALL, _SMALL_IF_SPARSE, _SPARSE_ROW = 200, 2000, 8  # chains that are quick to factorise
_MOST_WORK = 0.7  # of a level's work, for that of the next


class Factorised:
    """The exact solution, by sparse LU."""

    def __init__(self, chain: Chain) -> None:
        from scipy.sparse.linalg import splu

        moves = chain.graph().copy()  # SciPy may sort its entries
        self._matrix = sparse.diags_array(chain.leaks + moves.sum(axis=1)) - moves
        # The diagonal dominates, so it can give every pivot.
        options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        try:
            self._factors = splu(self._matrix.T.tocsc(), "COLAMD", **options)
        except RuntimeError:
            raise ConvergenceError("Rounding makes the equations singular.") from None

    def apply(self, residual: np.ndarray, step: np.ndarray, image: np.ndarray) -> None:
        step[:] = self._factors.solve(residual, "T")
        image[:] = self._matrix @ step


class Multigrid:
    """A sweep, a correction from the chain of groups of about four states, and another sweep."""

    def __init__(self, sweeps: GaussSeidel) -> None:
        self._sweeps, chain = sweeps, sweeps.chain
        pairs, weights, paired = _coarsened(chain, sweeps.is_ascending)
        fours, pair_weights, self._coarse = _coarsened(paired, sweeps.is_ascending)
        groups = len(self._coarse.leaks)
        # One more group, whose correction is always 0, takes the states that are in none.
        self._groups = (np.append(fours, -1) % (groups + 1)).astype(np.uint32)[pairs]
        self._weights = weights * np.append(pair_weights, 0)[pairs]
        self._work, self._coarse_work = np.empty((2, len(pairs))), np.zeros((3, groups + 1))

        self._inner: Preconditioner | None = None
        self._krylov = None
        if groups > (_SMALL_IF_SPARSE if self._coarse.entries < _SPARSE_ROW * groups else _SMALL):
            self._inner = Multigrid(GaussSeidel(self._coarse, sweeps.workers))
            if 2 * _work(self._coarse) < _MOST_WORK * _work(chain):
                self._krylov = Krylov(groups, 2)
        elif groups:
            self._inner = Factorised(self._coarse)

    def apply(self, residual: np.ndarray, step: np.ndarray, image: np.ndarray) -> None:
        (values, explained), (summed, correction, spare) = self._work, self._coarse_work[:, :-1]
        self._sweeps.apply(residual, values, explained)
        if self._inner is not None:
            _restrict(self._groups, self._weights, residual, explained, self._coarse_work[0])
            if self._krylov is None:
                self._inner.apply(summed, correction, spare)
            else:
                self._krylov.solve(self._coarse, self._inner, summed, correction, 0.0)
            _prolong(self._groups, self._coarse_work[1], values)
        self._sweeps.apply_from(values, residual, step, image)


def _work(chain: Chain) -> int:
    return chain.entries + 4 * len(chain.leaks)


@kernel
def _restrict(
    groups: np.ndarray, weights: np.ndarray, right: np.ndarray, image: np.ndarray, sums: np.ndarray
) -> None:
    """Add up each group's residuals."""
    fill(sums, 0.0)
    for state in range(len(groups)):
        sums[groups[state]] += weights[state] * (right[state] - image[state])


@kernel
def _prolong(groups: np.ndarray, by_group: np.ndarray, by_state: np.ndarray) -> None:
    for state in range(len(groups)):
        by_state[state] += by_group[groups[state]]


def _coarsened(chain: Chain, is_ascending: bool) -> tuple[np.ndarray, np.ndarray, Chain]:
    """Each state's group, or −1 for none; its weight there; and the chain of the groups."""
    states = len(chain.leaks)
    leaders, groups, links, heads = np.full((4, states), -1, np.int32)
    _pair_up(chain, is_ascending, leaders, np.zeros(states, bool))
    count = _number_groups(leaders, groups, links, heads)
    weights = np.ones(states)
    _estimate_occupancy(chain, is_ascending, weights, *np.zeros((2, states)))
    coarse = Chain(empty_rows(count, chain.entries), np.zeros(count))
    _add_up_groups(chain, groups, weights, links, heads, coarse, np.full(count, -1))
    return groups, weights, coarse


@kernel
def _pair_up(chain: Chain, is_ascending: bool, leaders: np.ndarray, is_paired: np.ndarray) -> None:
    """Pair each state with a likely successor that is free, or else add it to one's pair.

    The members of a group share a leader, which is one of them.
    """
    moves, states = chain.moves, len(leaders)
    for index in range(2 * states):
        is_pairing = index < states
        state = index if is_pairing else index - states
        state = states - 1 - state if is_ascending else state  # before its successors
        if leaders[state] >= 0:
            continue
        partner, best, most, total = -1, 0.0, 0.0, chain.leaks[state]
        for position in range(moves.offsets[state], moves.offsets[state + 1]):
            successor, probability = moves.entry(state, position)
            total, most = total + probability, max(most, probability)
            can_move = moves.offsets[successor] < moves.offsets[successor + 1]
            if probability > best and can_move and is_paired[successor] != is_pairing:
                partner, best = successor, probability
        if not chain.leaks[state] < _MOSTLY_LEAKS * total:
            continue
        if best < _STRONG * most:
            leaders[state] = -1 if is_pairing else state
        elif is_pairing:
            leaders[state] = leaders[partner] = state
            is_paired[state] = is_paired[partner] = True
        else:
            leaders[state] = leaders[partner]


@kernel
def _number_groups(
    leaders: np.ndarray, groups: np.ndarray, links: np.ndarray, heads: np.ndarray
) -> int:
    """Number them in the order of their leaders, and count them.

    A group's members are its head, and those that `links` leads to from there.
    """
    count = 0
    for state in range(len(leaders)):
        if leaders[state] == state:
            groups[state] = count
            count += 1
    for state in range(len(leaders)):
        if leaders[state] >= 0:
            groups[state] = group = groups[leaders[state]]
            links[state], heads[group] = heads[group], state
    return count


@kernel
def _estimate_occupancy(
    chain: Chain, is_ascending: bool, weights: np.ndarray, inflows: np.ndarray, inverses: np.ndarray
) -> None:
    """Take a few damped sweeps from `weights` of 1 towards the chain's stationary distribution.

    A group must move as its often visited members do. With equal weights, a queue that is nearly
    always empty could drift the wrong way.
    """
    (offsets, successors, probabilities), states = chain.moves, len(weights)
    for state in range(states):
        total = chain.leaks[state]
        inflows[state] += total
        for position in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
            inflows[successors[position]] += probabilities[position]
            total += probabilities[position]
        inverses[state] = 1 / total
    for _ in range(_OCCUPANCY_SWEEPS):
        for index in range(states):
            state = max(states - 1 - index if is_ascending else index, 0)
            change = _DAMPING * (max(inflows[state], 0.0) * inverses[state] - weights[state])
            weights[state] += change
            for position in range(np.uint64(offsets[state]), np.uint64(offsets[state + 1])):
                inflows[successors[position]] += change * probabilities[position]


@kernel
def _add_up_groups(
    chain: Chain,
    groups: np.ndarray,
    weights: np.ndarray,
    links: np.ndarray,
    heads: np.ndarray,
    coarse: Chain,
    places: np.ndarray,
) -> None:
    """A group's equation is a weighted sum of its members'. A move to no group is a leak."""
    moves, (offsets, successors, probabilities), used = chain.moves, coarse.moves, 0
    for group in range(len(places)):
        state, first, leak = heads[group], used, 0.0
        while state >= 0:
            leak += weights[state] * chain.leaks[state]
            for position in range(moves.offsets[state], moves.offsets[state + 1]):
                successor, probability = moves.entry(state, position)
                target, probability = groups[successor], weights[state] * probability
                if target < 0:
                    leak += probability
                elif places[target] >= first:
                    probabilities[places[target]] += probability
                elif target != group:
                    places[target], successors[used], probabilities[used] = (
                        used,
                        target,
                        probability,
                    )
                    used += 1
            state = links[state]
        offsets[group + 1], coarse.leaks[group] = used, leak
