"""Large known models of the kinds that operations researchers and planners solve.

Each maker returns a `Model`: a sparse matrix with a row for each (state, action), in that order,
and the mean reward of each pair. `CASES` pairs each with an objective.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats


class Model(NamedTuple):
    transitions: sparse.csr_matrix  # (states * actions, states)
    rewards: np.ndarray  # (states, actions)
    terminal: tuple[int, ...] = ()


def assemble(following: np.ndarray, probabilities: np.ndarray) -> sparse.csr_matrix:
    """Rows from arrays shaped (states, actions, outcomes). Repeated next states add up."""
    states, actions, outcomes = following.shape
    probabilities = np.broadcast_to(probabilities, following.shape)
    starts = np.arange(states * actions + 1) * outcomes
    matrix = sparse.csr_matrix(
        (probabilities.flatten(), following.flatten(), starts), (states * actions, states)
    )
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def grid(side: int, seed: int = 0) -> Model:
    """Cross a slippery square, of which a fifth is slow ground, to its last corner."""
    rng = np.random.default_rng(seed)
    row, column = np.divmod(np.arange(side * side), side)
    moves = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    reached = np.stack(
        [np.clip(row + r, 0, side - 1) * side + np.clip(column + c, 0, side - 1) for r, c in moves],
        axis=1,
    )
    following = reached[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4]
    rewards = -np.where(rng.random((side * side, 1)) < 0.2, 5.0, 1.0).repeat(4, axis=1)
    goal = side * side - 1
    following[goal], rewards[goal] = goal, 0
    return Model(assemble(following, np.array([0.8, 0.1, 0.1])), rewards, (goal,))


def tandem(room: int) -> Model:
    """Two queues in a row, each served slowly or, at a price, quickly."""
    first, second = np.divmod(np.arange((room + 1) ** 2), room + 1)
    here = first * (room + 1) + second
    arrival = np.where(first < room, here + room + 1, here)
    handover = np.where((first > 0) & (second < room), here - room, here)
    departure = np.where(second > 0, here - 1, here)
    following = np.stack([arrival, handover, departure, here], axis=1)[:, None].repeat(4, axis=1)
    speeds = np.array([[0.24, 0.24], [0.24, 0.34], [0.34, 0.24], [0.34, 0.34]])
    probabilities = np.column_stack([np.full(4, 0.28), speeds, 0.72 - speeds.sum(axis=1)])
    rewards = -(first + 1.5 * second)[:, None] - 12.0 * (speeds > 0.3).sum(axis=1)
    return Model(assemble(following, probabilities), rewards)


def lost_sales(most: int) -> Model:
    """Order stock that takes three periods to arrive. Demand that finds none is lost."""
    size = most + 1
    stock, next_due, last_due = np.unravel_index(np.arange(size**3), (size,) * 3)
    demand = np.arange(size)
    probabilities = stats.poisson.pmf(demand, most / 4)
    probabilities[-1] += 1 - probabilities.sum()
    left = np.maximum(stock[:, None] - demand, 0)
    lost = np.maximum(demand - stock[:, None], 0)
    orders = np.arange(size)
    on_hand = np.minimum(left + next_due[:, None], most)
    following = (on_hand[:, None] * size + last_due[:, None, None]) * size + orders[:, None]
    rewards = -((left + 9.0 * lost) @ probabilities)[:, None] - 0.5 * orders
    return Model(assemble(following, probabilities), rewards)


def machines(count: int, seed: int = 0) -> Model:
    """One repairer and many machines, of which at most one fails in a step."""
    rng = np.random.default_rng(seed)
    failure, output = rng.uniform(0.2, 0.6, count) / count, rng.uniform(1, 3, count)
    states, bits = np.arange(2**count), 1 << np.arange(count)
    tended = np.array([0, count // 3, 2 * count // 3])
    broken = (states[:, None] & bits) > 0
    # Each action repairs the first broken machine at or after its place in the row.
    chosen = np.stack([(np.roll(broken, -k, 1).argmax(1) + k) % count for k in tended], axis=1)
    repaired = states[:, None] & ~bits[chosen]
    following = np.concatenate([repaired[..., None] | bits, repaired[..., None]], axis=2)
    rewards = (~broken @ output)[:, None].repeat(3, axis=1)
    return Model(assemble(following, np.append(failure, 1 - failure.sum())), rewards)


def routing(room: int) -> Model:
    """Send each arrival to a quick server or a slow one, or turn it away at a price."""
    quick, slow = np.divmod(np.arange((room + 1) ** 2), room + 1)
    here = quick * (room + 1) + slow
    arrivals = [np.where(quick < room, here + room + 1, here), here + (slow < room), here]
    served = [np.where(quick > 0, here - room - 1, here), here - (slow > 0)]
    following = np.stack([np.stack([arrival, *served], axis=1) for arrival in arrivals], axis=1)
    rewards = -0.1 * (quick + slow)[:, None] - 400.0 * (following[..., 0] == here[:, None])
    return Model(assemble(following, np.array([0.48, 0.34, 0.18])), rewards)


def mountain_car(side: int) -> Model:
    """Moore's (1990) car on a grid of positions and speeds, interpolated bilinearly."""
    cells = np.arange(side * side)
    position, speed = np.divmod(cells[:, None], side)
    position, speed = position / (side - 1) * 1.7 - 1.2, speed / (side - 1) * 0.14 - 0.07
    speed = np.clip(speed + 0.001 * np.arange(-1, 2) - 0.0025 * np.cos(3 * position), -0.07, 0.07)
    position = np.clip(position + speed, -1.2, 0.5)
    speed = np.where(position <= -1.2, 0, speed)
    x, y = (position + 1.2) / 1.7 * (side - 1), (speed + 0.07) / 0.14 * (side - 1)
    row, column = np.minimum(x.astype(int), side - 2), np.minimum(y.astype(int), side - 2)
    x, y = (x - row).clip(0, 1), (y - column).clip(0, 1)
    following = (row * side + column)[..., None] + [0, 1, side, side + 1]
    weights = np.stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y], axis=2)
    goals, rewards = cells[-side:], -np.ones((side * side, 3))
    following[goals], rewards[goals] = goals[:, None, None], 0
    return Model(assemble(following, weights), rewards, tuple(goals.tolist()))


def racetrack(side: int, fastest: int = 3) -> Model:
    """Drive round a corner (Barto et al. 1995). A tenth of pushes fail, and a crash restarts."""
    shape = (side, side, 2 * fastest + 1, 2 * fastest + 1)
    x, y, u, v = (
        part[:, None, None] for part in np.unravel_index(np.arange(np.prod(shape)), shape)
    )
    pushes = np.indices((3, 3)).reshape(2, 9, 1) - 1
    u, v = (
        np.clip(w + push * [1, 0], 0, 2 * fastest) for w, push in zip((u, v), pushes, strict=True)
    )
    x, y = x + u - fastest, y + v - fastest
    on_track = (x >= 0) & (y >= 0) & (y < side) & ((x < side // 4) | (y > 3 * side // 4))
    start, finish = np.ravel_multi_index((0, 0, fastest, fastest), shape), np.prod(shape) - 1
    following = np.where(on_track, np.ravel_multi_index((x, y, u, v), shape, "clip"), start)
    following[on_track & (x >= side - 1)] = finish
    rewards = -np.ones(following.shape[:2])
    following[finish], rewards[finish] = finish, 0
    return Model(assemble(following, np.array([0.9, 0.1])), rewards, (int(finish),))


def wear(parts: int, levels: int) -> Model:
    """Parts wear out a level at a time. Renew none, the most worn, or all past half their life."""
    worn = np.stack(np.unravel_index(np.arange(levels**parts), (levels,) * parts), axis=1)
    strides = levels ** np.arange(parts)[::-1]
    worst = np.arange(parts) == worn.argmax(axis=1)[:, None]
    renewed = np.stack([0 * worst, worst, worn >= levels // 2], axis=1)
    after = worn[:, None] * (1 - renewed)
    here = (after @ strides)[..., None]
    following = np.concatenate([here + strides * (after < levels - 1), here], axis=2)
    rates = np.linspace(0.05, 0.15, parts)
    costs = (
        30.0 * renewed.any(axis=2) + 10 * renewed.sum(axis=2) + 50 * (after == levels - 1).sum(2)
    )
    return Model(assemble(following, np.append(rates, 1 - rates.sum())), -costs)


def two_products(most: int) -> Model:
    """Make one of two products to stock, or neither. Unmet demand waits, up to a limit."""
    size = 2 * most + 1
    levels = np.stack(np.divmod(np.arange(size * size), size), axis=1)
    here, strides = np.arange(size * size)[:, None], np.array([size, 1])
    made = np.hstack([here + strides * (levels < size - 1), here])
    sold = (here - strides * (levels > 0))[:, None].repeat(3, axis=1)
    costs = np.maximum(levels - most, 0) @ [1, 2] + np.maximum(most - levels, 0) @ [9, 14]
    following = np.concatenate([made[..., None], sold], axis=2)
    return Model(
        assemble(following, np.array([0.53, 0.27, 0.2])), -1.0 * costs[:, None].repeat(3, 1)
    )


def sailing(side: int) -> Model:
    """Sail to a corner in a shifting wind (Vanderbei 1996). Nearer the wind, a leg takes longer."""
    shape = (side, side, 8)
    x, y, wind = (part[:, None, None] for part in np.unravel_index(np.arange(side**2 * 8), shape))
    heading = np.arange(8)[:, None]
    dx, dy = (np.rint(f(heading * np.pi / 4)).astype(int) for f in (np.cos, np.sin))
    following = np.ravel_multi_index((x + dx, y + dy, (wind + np.arange(-1, 2)) % 8), shape, "clip")
    angle = np.abs((heading - wind + 4) % 8 - 4)
    rewards = -(np.array([1, 2, 3, 4, 20])[angle] * np.hypot(dx, dy))[..., 0]
    goals = np.arange(side**2 * 8)[-8:]
    following[goals], rewards[goals] = goals[:, None, None], 0
    return Model(assemble(following, np.array([0.3, 0.4, 0.3])), rewards, tuple(goals.tolist()))


def reservoir(levels: int, flows: int = 30) -> Model:
    """Release water, for a benefit that levels off, from a lake whose inflow wanders."""
    level, flow = (part[:, None, None] for part in np.divmod(np.arange(levels * flows), flows))
    release = np.minimum(3 * np.arange(10)[:, None], level)
    after = np.minimum(level - release + flow, levels - 1)
    following = after * flows + np.clip(flow + np.arange(-2, 3), 0, flows - 1)
    return Model(assemble(following, np.array([0.1, 0.2, 0.4, 0.2, 0.1])), np.sqrt(release[..., 0]))


def renumbered(model: Model, order: np.ndarray) -> Model:
    """The same model, whose state k is the state `order[k]`."""
    actions = model.rewards.shape[1]
    rows = model.transitions[(order[:, None] * actions + np.arange(actions)).ravel()]
    places = np.argsort(order).astype(np.int32)
    transitions = sparse.csr_matrix((rows.data, places[rows.indices], rows.indptr), rows.shape)
    transitions.sort_indices()
    return Model(transitions, model.rewards[order], tuple(places[list(model.terminal)].tolist()))


# The objective is a discount, "average" or "until-terminal".
CASES: dict[str, tuple[Callable[[], Model], float | str]] = {
    "grid-300, discounted": (lambda: grid(300), 0.999),
    "grid-300, until terminal": (lambda: grid(300), "until-terminal"),
    "tandem-200, discounted": (lambda: tandem(200), 0.999),
    "tandem-200, average": (lambda: tandem(200), "average"),
    "lost-sales-24, discounted": (lambda: lost_sales(24), 0.995),
    "lost-sales-24, average": (lambda: lost_sales(24), "average"),
    "machines-18, discounted": (lambda: machines(18), 0.99),
    "machines-18, average": (lambda: machines(18), "average"),
    "grid-1000, until terminal": (lambda: grid(1000), "until-terminal"),
    "tandem-1000, discounted": (lambda: tandem(1000), 0.999),
    "routing-200, discounted": (lambda: routing(200), 0.999),
    "routing-200, average": (lambda: routing(200), "average"),
    "mountain-car-300, discounted": (lambda: mountain_car(300), 0.995),
    "mountain-car-300, until terminal": (lambda: mountain_car(300), "until-terminal"),
    "racetrack-50, until terminal": (lambda: racetrack(50), "until-terminal"),
    "wear-5x10, discounted": (lambda: wear(5, 10), 0.995),
    "wear-5x10, average": (lambda: wear(5, 10), "average"),
    # These played no part in shaping the solvers.
    "two-products-100, discounted": (lambda: two_products(100), 0.999),
    "two-products-100, average": (lambda: two_products(100), "average"),
    "sailing-100, until terminal": (lambda: sailing(100), "until-terminal"),
    "reservoir-1000, discounted": (lambda: reservoir(1000), 0.995),
    "reservoir-1000, average": (lambda: reservoir(1000), "average"),
}


def made(case: str, shuffle: bool) -> tuple[Model, float | str]:
    """A case's model and objective. Shuffling leaves the first state first."""
    make, objective = CASES[case]
    model = make()
    if shuffle:
        others = 1 + np.random.default_rng(0).permutation(len(model.rewards) - 1)
        model = renumbered(model, np.append(0, others))
    return model, objective
