"""Number the states so that successors come first, and sweep through them in that order.

The order is topological between strongly connected components (Dai and Goldsmith 2007), and within
one it is by distance from where the process ends up. It makes the work independent of the user's
numbering, and keeps neighbours together in memory. No answer's correctness depends on it.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from posterity._core.arrays import frozen
from posterity._core.jit import kernel
from posterity.mdp.tabular import Tabular, empty_rows, state_graph
from posterity.solvers.large.workers import Workers

_LIKELY = 0.05  # of an action's likeliest move to another state
_SMALLEST_LAYER = 32  # states
_WIDEST_WINDOW, _NARROW_WINDOW = 100, 4  # layers
_CHECK_EVERY, _HEADWAY = (
    12,
    0.2,
)  # a layer whose change falls more slowly would never settle in time
_SETTLED = 2e-15  # a relative change


def likely_order(model: Tabular) -> tuple[np.ndarray, np.ndarray]:
    """The states in that order, and the place at which each layer starts, followed by their number.

    A *layer* is the states at one distance, or at several if they are few.
    """
    states, entries = len(model.rewards), len(model.rows.successors)
    offsets, successors = np.zeros(states + 1, np.int32), np.empty(entries + 1, np.int32)
    arrivals = np.full(states, -np.inf)
    _likely_moves(model, offsets, successors, arrivals, np.full(states, -1, np.int32))
    edges = np.ones(offsets[-1]), successors[: offsets[-1]], offsets
    graph = sparse.csr_array(edges, (states, states))
    # SciPy numbers each component after all those that it leads to.
    count, components = csgraph.connected_components(graph, connection="strong")
    roots = np.full(count, -1)
    _roots_of_closed_components(offsets, successors, components, best_rewards(model), roots)
    roots = roots[roots >= 0]

    # A goal pays more on arrival than a trap does, and a good policy heads for the goal.
    is_goal = arrivals[roots] == arrivals[roots].max()
    reverse, order, distances = graph.tocsc(), np.empty(states, np.int64), np.full(states, -1)
    found = _search_backward(reverse.indptr, reverse.indices, roots[is_goal], 0, order, distances)
    _search_backward(reverse.indptr, reverse.indices, roots[~is_goal], found, order, distances)
    order = order[components[order].argsort(kind="stable")]

    starts = 1 + np.flatnonzero(np.diff(distances[order]) | np.diff(components[order]))
    starts = starts[np.diff(starts // _SMALLEST_LAYER, prepend=0) > 0]
    return order, np.concatenate([[0], starts, [states]])


def banded_order(model: Tabular) -> np.ndarray:
    """The states in an order that keeps every move short (Cuthill and McKee 1969)."""
    graph = state_graph(matrix_of(model), model.allowed)
    return csgraph.reverse_cuthill_mckee(graph + graph.T, symmetric_mode=True).astype(np.int64)


def matrix_of(model: Tabular) -> sparse.csr_array:
    """The transitions for SciPy, with a row for each pair."""
    offsets, successors, probabilities = model.rows
    shape = model.allowed.size, len(model.allowed)
    return sparse.csr_array((probabilities, successors.view(np.int32), offsets), shape)


def renumbered(model: Tabular, order: np.ndarray) -> Tabular:
    """The same model, whose state k is the state `order[k]`."""
    places = np.empty(len(order), np.uint32)
    places[order] = np.arange(len(order))
    rows = empty_rows(model.allowed.size, len(model.rows.successors))
    copy = Tabular(rows, model.rewards.take(order, 0), frozen(model.allowed.take(order, 0)))
    _copy_rows(model, order, places, copy)
    return copy


def best_rewards(model: Tabular) -> np.ndarray:
    """`[s]`: the highest reward of an allowed action, and −∞ in a terminal state."""
    best = np.full(len(model.rewards), -np.inf)
    for rewards, allowed in zip(model.rewards.T, model.allowed.T, strict=True):
        np.maximum(best, rewards, out=best, where=allowed)
    return best


def windowed_values(
    model: Tabular, layers: np.ndarray, discount: float, workers: Workers
) -> np.ndarray:
    """Gauss–Seidel value iteration, on a window of layers that slides away from the first.

    After each sweep the window takes in a layer, and lets go of those that have stopped
    changing. Where the process heads for a goal, a few dozen sweeps of each state leave the
    optimal values. Elsewhere the layers do not settle, and the result is only a start.
    """
    rewards = best_rewards(model)
    # From low values, no action is drawn to the layers that are yet to be swept.
    lowest = rewards.min(where=rewards > -np.inf, initial=0) / max(1 - discount, 1 / len(rewards))
    values = np.where(rewards > -np.inf, lowest, 0.0)
    low, widest, earlier = 0, _WIDEST_WINDOW, (-1, np.inf)
    for sweep in range(1, len(layers) + widest):
        workers.check()
        high = min(sweep, len(layers) - 1)
        low, change = _sweep_layers(model, discount, 0.0, layers, low, high, values)
        if sweep % _CHECK_EVERY == 0:
            if low == earlier[0] and change > _HEADWAY * earlier[1]:
                widest = _NARROW_WINDOW
            earlier = low, change
        if sweep - low >= widest:
            low, widest = sweep + 1 - widest, max(widest - 1, _NARROW_WINDOW)
        else:
            widest = min(widest + 1, _WIDEST_WINDOW)
        if low >= len(layers) - 1:
            break
    return values


def sweep_in_order(model: Tabular, discount: float, gain: float, values: np.ndarray) -> None:
    """One sweep of Gauss–Seidel value iteration, with `gain` taken from every reward."""
    _sweep_layers(model, discount, gain, np.array([0, len(values)]), 0, 1, values)


@kernel
def _sweep_layers(
    model: Tabular,
    discount: float,
    gain: float,
    layers: np.ndarray,
    low: int,
    high: int,
    values: np.ndarray,
) -> tuple[int, float]:
    """Return the first layer that changed, and by how much."""
    actions, unsettled, first_change = model.rewards.shape[1], high, 0.0
    offsets, successors, probabilities = model.rows
    for layer in range(low, high):
        change = 0.0
        for state in range(np.uint64(layers[layer]), np.uint64(layers[layer + 1])):
            best, before = -np.inf, values[state]
            for action in range(np.uint64(actions)):
                row, expected, stays = state * np.uint64(actions) + action, 0.0, 0.0
                for position in range(np.uint64(offsets[row]), np.uint64(offsets[1:][row])):
                    successor, probability = successors[position], probabilities[position]
                    if successor == state:
                        stays += probability
                    else:
                        expected += probability * values[successor]
                q = model.rewards[state, action] - gain + discount * expected
                if stays > 0:
                    q = q / (1 - discount * stays) if discount * stays < 1 else -np.inf
                if model.allowed[state, action]:
                    best = max(best, q)
            if best > -np.inf:
                values[state] = best
                change = max(change, abs(best - before) - _SETTLED * abs(best))
        if change > 0 and layer < unsettled:
            unsettled, first_change = layer, change
    return unsettled, first_change


@kernel
def _likely_moves(
    model: Tabular,
    offsets: np.ndarray,
    successors: np.ndarray,
    arrivals: np.ndarray,
    last_origin: np.ndarray,
) -> None:
    """Write the graph of the likely moves of any action, and the best reward into each state."""
    (states, actions), rows, used = model.rewards.shape, model.rows, 0
    for state in range(states):
        for action in range(actions):
            start, stop = rows.extent(state * actions + action)
            positions, most = range(np.uint64(start), np.uint64(stop)), 0.0
            for position in positions:
                if rows.successors[position] != state:
                    most = max(most, rows.probabilities[position])
            for position in positions:
                successor = rows.successors[position]
                if successor == state or rows.probabilities[position] < _LIKELY * most:
                    continue
                arrivals[successor] = max(arrivals[successor], model.rewards[state, action])
                if last_origin[successor] != state:
                    successors[used], last_origin[successor] = successor, state
                    used += 1
        offsets[state + 1] = used


@kernel
def _roots_of_closed_components(
    offsets: np.ndarray,
    successors: np.ndarray,
    components: np.ndarray,
    rewards: np.ndarray,
    roots: np.ndarray,
) -> None:
    """Give each component that no edge leaves its state of highest reward."""
    for state in range(len(components)):
        root = roots[components[state]]
        if root < 0 or rewards[state] > rewards[root]:
            roots[components[state]] = state
    for state in range(len(components)):
        for position in range(offsets[state], offsets[state + 1]):
            if components[successors[position]] != components[state]:
                roots[components[state]] = -1


@kernel
def _search_backward(
    offsets: np.ndarray,
    predecessors: np.ndarray,
    roots: np.ndarray,
    found: int,
    order: np.ndarray,
    distances: np.ndarray,
) -> int:
    """Add to the `found` states of `order` by breadth-first search, and return their new number."""
    index = found
    for root in roots:
        order[found], distances[root] = root, 0
        found += 1
    while index < found:
        state, index = order[index], index + 1
        for position in range(offsets[state], offsets[state + 1]):
            predecessor = predecessors[position]
            if distances[predecessor] < 0:
                order[found], distances[predecessor] = predecessor, distances[state] + 1
                found += 1
    return found


@kernel
def _copy_rows(model: Tabular, order: np.ndarray, places: np.ndarray, copy: Tabular) -> None:
    actions, source, target, used = model.rewards.shape[1], model.rows, copy.rows, np.uint64(0)
    for place in range(len(order)):
        for action in range(actions):
            start, stop = source.extent(order[place] * actions + action)
            for position in range(np.uint64(start), np.uint64(stop)):
                target.successors[used] = places[source.successors[position]]
                target.probabilities[used] = source.probabilities[position]
                used += np.uint64(1)
            target.offsets[place * actions + action + 1] = used
