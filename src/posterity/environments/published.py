"""Problems on which the literature compares agents, other than RiverSwim and DeepSea."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from posterity._core.arrays import numeric
from posterity._core.errors import InputError, whole_number
from posterity._core.randomness import generator
from posterity._core.types import Seed
from posterity.environments.small_models import Branches, model_of_rule
from posterity.mdp.finite import MDP
from posterity.mdp.objectives import AverageReward, Discounted, Horizon, UntilTerminal

MAX_GARNET_TRANSITIONS = 50_000_000
_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}  # an ace is 1
_BUST = 22
_DEATH, _SURVIVAL, _AFTER_THE_END = 713, 714, 715  # ICU-Sepsis's terminal states


def sixarms() -> MDP:
    """SixArms (Strehl and Littman 2008): the harder a room is to enter, the more it pays.

    In the hub, state 0, action k tries to enter room k + 1. In a room some actions stay and
    collect its reward, and the others return to the hub.
    """
    entering = 1, 0.15, 0.1, 0.05, 0.03, 0.01
    pay = 50, 133, 300, 800, 1660, 6000

    def rule(room: int, arm: int) -> Branches:
        if room == 0:
            return [(entering[arm], arm + 1, 0), (1 - entering[arm], 0, 0)]
        stays = arm != 4 if room == 1 else arm == room - 1
        return [(1, room, pay[room - 1])] if stays else [(1, 0, 0)]

    return model_of_rule(range(7), range(6), rule, objective=AverageReward())


def garnet(states: int = 30, actions: int = 4, branching: int = 3, seed: Seed = 0) -> MDP:
    """A Garnet problem (Archibald, McKinnon and Thomas 1995), with a discount of .95.

    Each pair leads to `branching` different states, chosen at random, whose probabilities are the
    gaps between uniform cuts of [0, 1]. Rewards are Bernoulli, with uniform means.
    """
    pairs = whole_number("states", states) * whole_number("actions", actions)
    whole_number("branching", branching, most=states)
    whole_number("states × actions × branching", pairs * branching, most=MAX_GARNET_TRANSITIONS)
    rng = generator(seed)
    successors = np.concatenate([rng.choice(states, branching, False) for _ in range(pairs)])
    probabilities = rng.dirichlet(np.ones(branching), pairs).ravel()
    offsets = branching * np.arange(pairs + 1)
    transitions = sparse.csr_array((probabilities, successors, offsets), (pairs, states))
    rewards = rng.random((states, actions))
    return MDP(transitions, rewards, reward_noise="bernoulli", objective=Discounted(0.95))


def bandit(
    arms: int = 10, means: ArrayLike | None = None, sd: ArrayLike | None = None, seed: Seed = 0
) -> MDP:
    """A multi-armed bandit: one state, and a horizon of 1.

    Args:
        arms: how many arms there are, unless `means` says.
        means: each arm's mean reward. By default they are uniform on [0, 1], drawn from `seed`.
        sd: the standard deviation of Gaussian rewards, for all arms or for each. By default
            rewards are Bernoulli.
    """
    if means is None:
        means = generator(seed).random(whole_number("arms", arms, most=1_000_000))
    rewards = numeric("means", means)
    if rewards.ndim != 1 or not rewards.size:
        raise InputError("means must be a list of numbers, one for each arm.")
    if np.ndim(sd) and np.shape(sd) != rewards.shape:  # type: ignore[arg-type]
        raise InputError(f"sd must be one number, or one for each of the {len(rewards)} arms.")
    noise: Any = "bernoulli" if sd is None else np.zeros((1, len(rewards))) + numeric("sd", sd)
    # The smallest range that holds the means would tell an agent the best of them.
    bounds = min(0, np.floor(rewards.min())), max(1, np.ceil(rewards.max()))
    return MDP(
        np.ones((1, len(rewards), 1)),
        rewards[None],
        reward_noise=noise,
        reward_range=None if sd is None else bounds,
        objective=Horizon(1),
    )


class Hand(NamedTuple):
    total: int
    showing: int  # the dealer's card
    usable_ace: bool
    natural: bool  # 21 in the first two cards


def blackjack() -> MDP:
    """Blackjack from an endless deck (Sutton and Barto 2018, example 5.1), as in Gymnasium.

    A state is the player's total, the dealer's card, whether an ace counts as 11, and whether the
    hand is a natural, which wins unless the dealer has one too. A win pays 1 and a loss −1.
    """
    start: dict[Hand, float] = defaultdict(float)
    for first, p in _CARDS.items():
        for second, q in _CARDS.items():
            total, usable_ace = _with_card(*_with_card(0, False, first), second)
            for showing, r in _CARDS.items():
                start[Hand(total, showing, usable_ace, total == 21)] += p * q * r
    return MDP.from_function(
        dict(sorted(start.items())), ["stick", "hit"], _play_hand, objective=UntilTerminal()
    )


def _play_hand(hand: Hand, action: str) -> Iterator[tuple[float, Hand, float, bool]]:
    over = Hand(0, 0, False, False)
    for card, p in _CARDS.items():
        if action == "hit":
            total, usable_ace = _with_card(hand.total, hand.usable_ace, card)
            after = Hand(total, hand.showing, usable_ace, False)
            yield (p, over, -1, True) if total > 21 else (p, after, 0, False)
            continue
        dealer = _with_card(*_with_card(0, False, hand.showing), card)
        if hand.natural:
            yield p, over, dealer[0] != 21, True
            continue
        for final, q in _dealers_totals(*dealer).items():
            yield p * q, over, 1 if final == _BUST else np.sign(hand.total - final), True


def _with_card(total: int, usable_ace: bool, card: int) -> tuple[int, bool]:
    hard = total - 10 * usable_ace + card
    usable_ace = (usable_ace or card == 1) and hard <= 11
    return hard + 10 * usable_ace, usable_ace


@cache
def _dealers_totals(total: int, usable_ace: bool) -> dict[int, float]:
    """The distribution of the dealer's last total. The dealer draws until it is at least 17."""
    if total >= 17:
        return {min(total, _BUST): 1.0}
    totals = dict.fromkeys(range(17, _BUST + 1), 0.0)
    for card, p in _CARDS.items():
        for final, q in _dealers_totals(*_with_card(total, usable_ace, card)).items():
            totals[final] += p * q
    return totals


def icu_sepsis() -> MDP:
    """ICU-Sepsis (Choudhary, Gupta and Thomas 2024): 716 states of a patient, and 25 doses.

    Survival pays 1. The model is read from its authors' package, `icu-sepsis`. It is a benchmark,
    and no guide to treatment.
    """
    if (assets := icu_sepsis_assets()) is None:
        raise InputError("ICU-Sepsis is read from its own package. Run: pip install icu-sepsis")
    with np.load(assets / "dynamics.npz") as arrays:
        transitions, start = arrays["tx_mat"], arrays["d_0"]
    matrix = sparse.csr_array(transitions.reshape(-1, len(start)))
    rewards = sparse.csr_array(matrix.astype(bool) * (np.arange(len(start)) == _SURVIVAL))
    terminal = [_DEATH, _SURVIVAL, _AFTER_THE_END]
    return MDP(matrix, rewards.astype(float), start, terminal=terminal, objective=UntilTerminal())


def icu_sepsis_assets() -> Path | None:
    """Where its package, if installed, keeps the model. Importing it would import the old Gym."""
    package = importlib.util.find_spec("icu_sepsis")
    return Path(package.origin).parent / "envs" / "assets" if package and package.origin else None
