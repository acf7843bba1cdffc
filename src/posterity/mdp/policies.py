"""A user's policy, in any of its forms, as checked probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from posterity._core.arrays import numeric
from posterity._core.errors import InputError
from posterity.mdp.spaces import FiniteSpace, GameSpace, by_player

Policies = Sequence[np.ndarray]  # for each player, probabilities [stage, s, a]


def policy_probabilities(policy: Any, space: FiniteSpace, horizon: int = 0) -> np.ndarray:
    """Return `[stage, s, a]`, with one stage unless the policy changes over a horizon.

    `policy` is action indices `[s]`, probabilities `[s, a]`, either of those after an axis of
    `horizon` stages, or a dict from each state to an action or to `{action: probability}`.
    """
    from posterity.mdp.validation import check_pairs, is_distribution  # it loads SciPy

    if isinstance(policy, Mapping):
        probabilities = _from_labels(policy, space)
    else:
        probabilities = _from_array(policy, space, horizon)
    probabilities = probabilities.reshape(-1, *space.shape)
    probabilities[:, space.terminal] = 0
    fine = is_distribution(probabilities).all(axis=0) | space.terminal
    if not fine.all():
        raise InputError(
            f"The policy must give state {space.states[fine.argmin()]!r} an action, or "
            "probabilities that sum to 1."
        )
    check_pairs(
        space.allowed | ~probabilities.any(axis=0),
        space,
        "The policy uses {}, which is not allowed.",
    )
    probabilities[:, ~space.terminal] /= probabilities[:, ~space.terminal].sum(2, keepdims=True)
    return probabilities


def with_exploration(greedy: Any, rate: float, allowed: np.ndarray) -> np.ndarray:
    """The probabilities of actions, if a uniformly random allowed one is taken at `rate`."""
    return (1 - rate) * greedy + rate * (allowed / allowed.sum(axis=-1, keepdims=True))


def player_policy(policy: Any, space: GameSpace, player: int, horizon: int = 0) -> np.ndarray:
    """`policy_probabilities`, for one player of a game."""
    try:
        return policy_probabilities(policy, space.own[player], horizon)
    except InputError as error:
        raise InputError(f"Player {space.players[player]!r}: {error}") from None


def players_policies(policies: Any, space: GameSpace, horizon: int = 0) -> Policies:
    listed = by_player("policies", policies, space.players)
    return [player_policy(policy, space, k, horizon) for k, policy in enumerate(listed)]


def _from_labels(policy: Mapping[Any, Any], space: FiniteSpace) -> np.ndarray:
    probabilities = np.zeros(space.shape)
    for label, choice in policy.items():
        state = space.states.find(label)
        if not space.terminal[state]:
            shares = choice if isinstance(choice, Mapping) else {choice: 1.0}
            actions = [space.actions.find(action) for action in shares]
            probabilities[state, actions] = numeric("The policy", list(shares.values()))
    return probabilities


def _from_array(policy: Any, space: FiniteSpace, horizon: int) -> np.ndarray:
    states, actions = space.shape
    array = numeric("A policy that is not a dict", policy)
    stages = [(), (horizon,)] if horizon else [()]
    could_be_indices = array.shape in [(*lead, states) for lead in stages]
    could_be_probabilities = array.shape in [(*lead, states, actions) for lead in stages]
    if could_be_indices and not (could_be_probabilities and np.asarray(policy).dtype.kind == "f"):
        return (array[..., None] == np.arange(actions)).astype(float)
    if not could_be_probabilities:
        raise InputError(
            f"The policy has shape {array.shape}. Give {states} action indices or probabilities of "
            f"shape {space.shape}" + (f", once or for each of {horizon} steps." if horizon else ".")
        )
    return array
