"""Where a fixed policy leads: simulated paths, their mean, and the long-run distribution."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import PolicyLike, Seed
from posterity.mdp.continuous import (
    Simulator,
    chooser,
    returns,
    rollout,
    rollout_steps,
)
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.objectives import Objective, checked_objective, discount_of
from posterity.mdp.policies import policy_probabilities
from posterity.mdp.trajectories import Trajectories

if TYPE_CHECKING:
    import pandas as pd

_ALWAYS_DIRECT = 2000  # states
_MOST_SWEEPS = 2000
_SETTLED = 1e-15  # the total change in a sweep
_PATHS = 20_000


class SimulatedValue(NamedTuple):
    """What `evaluate` returns with continuous states: the mean over 20,000 paths from the start.

    Every policy meets the same random numbers, so the error of a difference is often less.

    Attributes:
        value: the mean of the objective.
        standard_error: of that mean.
    """

    value: float
    standard_error: float


def simulated_value(
    model: Simulator, policy: object, objective: Objective | None
) -> SimulatedValue:
    objective = checked_objective(objective or getattr(model, "objective", None))
    choose, steps = chooser(model.space, policy), rollout_steps(objective)
    totals = returns(model, choose, _PATHS, steps, discount_of(objective), 0)
    return SimulatedValue(float(totals.mean()), float(totals.std(ddof=1) / _PATHS**0.5))


def simulate_log(
    mdp: MDP | Simulator,
    policy: PolicyLike,
    subjects: int,
    steps: int,
    rng: Seed = 0,
) -> "pd.DataFrame":
    """Follow each subject for `steps` steps or until a terminal state, under one fixed policy.

    The columns are subject, time, state, action, reward (or cost), next_state and terminated.
    With continuous states, each variable NAME has the columns NAME and next_NAME in their place.
    """
    if isinstance(mdp, Simulator):
        return _continuous_log(mdp, policy, subjects, steps, rng)
    if isinstance(mdp, Game):
        raise InputError("For a game's log, use play(game, policies).to_frame().")
    if checked_model(mdp).batch_size is not None:
        raise InputError("A log comes from one model, not a batch. Give mdp[k].")
    return simulated_paths(mdp, policy_probabilities(policy, mdp.space), subjects, steps, rng)


def _continuous_log(
    model: Simulator, policy: PolicyLike, subjects: int, steps: int, rng: Seed
) -> "pd.DataFrame":
    import pandas as pd

    subjects, steps = whole_number("subjects", subjects), whole_number("steps", steps)
    space, names = model.space, model.space.variables.names
    afterwards = [f"next_{name}" for name in names]
    if taken := {"subject", "time", "reward", "terminated", *afterwards} & set(names):
        raise InputError(f"A log has its own column {min(taken)!r}, so rename that variable.")
    paths = rollout(model, chooser(space, policy), subjects, steps, generator(rng))
    batches, are_live = zip(*paths, strict=True)
    subject, time = np.transpose(are_live).nonzero()
    rows = Trajectories.joined(batches).rows(time * subjects + subject)

    def labelled(names: Sequence[str], states: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: space.levels[at].take(column.astype(int)) if at in space.levels else column
            for at, (name, column) in enumerate(zip(names, states.T, strict=False))
        }

    columns = {"subject": subject, "time": time} | labelled(names, rows.states)
    columns |= {"action": space.actions.take(rows.actions), "reward": rows.rewards}
    columns |= labelled(afterwards, rows.next_states) | {"terminated": rows.terminated}
    return pd.DataFrame(columns).infer_objects()


def simulated_paths(
    mdp: MDP, policy: np.ndarray, subjects: int, steps: int, rng: Seed
) -> "pd.DataFrame":
    """`simulate_log`, for probabilities `[stage, s, a]`."""
    import pandas as pd

    subjects, steps = whole_number("subjects", subjects), whole_number("steps", steps)
    rng, actions = generator(rng), len(mdp.actions)
    staged = policy.cumsum(axis=2)
    matrix, means = mdp.outcomes()
    passed = np.append(0, matrix.data.cumsum())
    subject, state = np.arange(subjects), rng.choice(len(mdp.states), subjects, p=mdp.start)
    batches = []
    for time in range(steps):
        choices = staged[min(time, len(staged) - 1)]
        action = (rng.random((len(state), 1)) * choices[state, -1:] < choices[state]).argmax(axis=1)
        first, stop = (matrix.indptr[state * actions + action + end] for end in (0, 1))
        entry = passed.searchsorted(passed[first] + rng.random(len(state)), "right") - 1
        entry = np.minimum(entry, stop - 1)
        after = matrix.indices[entry]
        batches.append((subject, np.full(len(state), time), state, action, means[entry], after))
        subject, state = subject[~mdp.terminal[after]], after[~mdp.terminal[after]]
        if not len(state):
            break
    subject, times, state, action, reward, after = map(np.concatenate, zip(*batches, strict=True))
    if mdp.is_bernoulli:
        low, high = mdp.reward_range
        reward = np.where(rng.random(len(reward)) * (high - low) < reward - low, high, low)
    elif mdp.reward_noise is not None:
        reward = rng.normal(reward, mdp.reward_noise[state, action])
    states, labels = (pd.Series(list(each)).to_numpy() for each in (mdp.states, mdp.actions))
    columns = {"subject": subject, "time": times, "state": states[state], "action": labels[action]}
    columns |= {"cost" if mdp.costs else "reward": mdp.sign * reward}
    columns |= {"next_state": states[after], "terminated": mdp.terminal[after]}
    return pd.DataFrame(columns).sort_values(["subject", "time"], ignore_index=True)


def long_run_distribution(mdp: MDP, actions: np.ndarray) -> np.ndarray:
    """`[s]`: the long-run share of time in each state, from the start, under `actions[s]`.

    Terminal states absorb. The chain may be periodic, and may have several closed classes.
    """
    rows = sparse.csr_array(mdp.matrix)[np.arange(len(actions)) * len(mdp.actions) + actions]
    chain = sparse.csr_array(rows + sparse.diags_array(mdp.terminal.astype(float)))
    if len(actions) > _ALWAYS_DIRECT:
        # A chain that mixes quickly would fill its factors in, and needs only a few sweeps.
        forward, shares = sparse.csr_array(chain.T), mdp.start
        for _ in range(_MOST_SWEEPS):
            shares, before = (shares + forward @ shares) / 2, shares  # halving removes any period
            if np.abs(shares - before).sum() <= _SETTLED:
                return shares / shares.sum()
    return _by_elimination(chain, mdp.start)


def _by_elimination(chain: sparse.csr_array, start: np.ndarray) -> np.ndarray:
    """Each closed class has the visits between returns to one of its states (Norris 1997, 1.7)."""
    from scipy.sparse import csgraph

    count, classes = csgraph.connected_components(chain, connection="strong")
    origins, targets = (classes[ends] for ends in chain.nonzero())
    is_transient = np.isin(classes, origins[origins != targets])
    arrivals = start + _visits(chain, is_transient, start) @ chain
    masses = np.bincount(classes, arrivals * ~is_transient, count)

    # From a rare state the visits could overflow, so each class returns to its likeliest.
    is_met, returns = masses[classes] > 0, np.zeros(len(start), bool)
    order = np.lexsort((_visits(chain, is_met, arrivals, leak=1e-10), classes))
    returns[order[np.diff(classes[order], append=count) > 0]] = True
    returns &= is_met
    visits = returns + _visits(chain, is_met & ~returns, returns @ chain)
    shares = visits * (masses / np.maximum(np.bincount(classes, visits, count), 1))[classes]
    if not abs(shares.sum() - 1) + np.abs(shares @ chain - shares).sum() < 1e-8:
        raise ConvergenceError(
            "The stationary distribution cannot be computed accurately, because some states are "
            "almost never reached from others. Simulate the policy instead."
        )
    return np.maximum(shares, 0)


def _visits(
    chain: sparse.csr_array, within: np.ndarray, entries: np.ndarray, leak: float = 0.0
) -> np.ndarray:
    """The expected visits to each state of `within`, until the chain leaves it or leaks away."""
    from scipy.sparse import linalg

    visits = np.zeros(len(within))
    if within.any():
        moves = (chain - sparse.diags_array(chain.diagonal()))[within]
        # The probability of leaving a state is summed, since taking it from 1 would lose digits.
        system = sparse.diags_array(moves.sum(axis=1) + leak) - moves[:, within]
        visits[within] = linalg.spsolve(system.T.tocsc(), entries[within], "MMD_AT_PLUS_A")
    return visits
