"""Where a fixed policy leads in a finite model: simulated paths, and the long-run distribution."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from posterity._core.errors import ConvergenceError, InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import PolicyLike, Seed
from posterity.mdp.finite import MDP, checked_model
from posterity.mdp.game import Game
from posterity.mdp.policies import policy_probabilities

if TYPE_CHECKING:
    import pandas as pd

_ALWAYS_DIRECT = 2000  # states
_MOST_SWEEPS = 2000
_SETTLED = 1e-15  # the total change in a sweep


def simulate_log(
    mdp: MDP, policy: PolicyLike, subjects: int, steps: int, rng: Seed = 0
) -> "pd.DataFrame":
    """Follow each subject for `steps` steps or until a terminal state, under one fixed policy.

    The columns are subject, time, state, action, reward (or cost), next_state and terminated.
    """
    if isinstance(mdp, Game):
        raise InputError("For a game's log, use play(game, policies).to_frame().")
    if checked_model(mdp).batch_size is not None:
        raise InputError("A log comes from one model, not a batch. Give mdp[k].")
    return simulated_paths(mdp, policy_probabilities(policy, mdp.space), subjects, steps, rng)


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
            "The stationary distribution is lost in rounding, since some states all but never meet."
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
