"""How often the 95% intervals of `infer_game` hold the truth.

Games have 3 states and a discount of .9. Each data set has 20 or 200 observations of every state
and joint action, in turn. Games from the prior have known rewards. Fixed games have rewards that
are learned, through noise. Each cell gives the share for the reported interval and then for the
plain, central one. A share is over the players too.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

import posterity as po
from posterity.inference.games import regrets
from posterity.inference.result import GAME_REGRETS

KINDS = ("cooperative", "zero-sum", "general-sum")
OBJECTIVE, SIZES, NOISE = po.Discounted(0.9), (20, 200), 0.3
Maker = Callable[[np.random.Generator], po.Game]


def copied(game: po.Game, actions: list[int]) -> po.Game:
    """Both players choose among these of their actions, so any that is repeated ties."""
    transitions = game.transitions[:, actions][:, :, actions]
    return po.Game(transitions, game.rewards[:, :, actions][..., actions])


def cases(seed: int) -> dict[str, Maker | po.Game]:
    found: dict[str, Maker | po.Game] = {}
    for kind in KINDS:
        found[f"from the prior, {kind}"] = partial(po.random_game, 3, 2, 2, kind, 1 / 3)
    for kind in KINDS:
        found[f"fixed, {kind}"] = po.random_game(3, 3, kind=kind, seed=seed)
    found["fixed, three players"] = po.random_game(3, 2, 3, seed=seed)
    found["tied, coordination"] = po.coordination()
    found["tied, one action twice"] = copied(po.random_game(3, 2, seed=seed), [0, 0, 1])
    for kind in KINDS:
        found[f"all tied, {kind}"] = copied(po.random_game(3, 1, kind=kind, seed=seed), [0, 0, 0])
    return found


def observed(game: po.Game, size: int, is_noisy: bool, rng: np.random.Generator) -> po.Posterior:
    options = (
        {"kind": game.kind, "reward_range": (-1, 1)} if is_noisy else {"rewards": game.rewards}
    )
    counts, players = game.space.action_counts, len(game.players)
    posterior = po.Posterior(len(game.states), counts, players=players, **options)
    cells = np.arange(game.matrix.size).repeat(rng.multinomial(size, game.matrix).ravel())
    states, *actions, successors = np.unravel_index(cells, game.transitions.shape)
    noise = is_noisy * NOISE * rng.standard_normal((len(cells), players))
    if game.kind != "general-sum":
        noise = noise[:, :1] * (1 if game.kind == "cooperative" else np.array([1, -1]))
    rewards = game.rewards[:, states, *actions].T + noise
    posterior.update(states, np.transpose(actions), rewards, successors)
    return posterior


def trial(
    game: po.Game, posterior: po.Posterior, draws: int, rng: np.random.Generator
) -> dict[str, tuple[po.Draws, np.ndarray]]:
    """Each quantity's draws, with its truth. The user's own policies are a true equilibrium."""
    options = {"draws": draws, "seed": int(rng.integers(2**32)), "progress": False}
    found = po.infer_game(posterior, OBJECTIVE, **options)
    own = po.solve(game, OBJECTIVE)
    given = po.infer_game(posterior, OBJECTIVE, policies=own.policies, **options)
    assert not found.withheld
    proposed = po.evaluate(game, found.equilibrium.policies, OBJECTIVE)
    truth = po.solve(game, OBJECTIVE, near=found.equilibrium)
    drawn = [
        po.solve(one, OBJECTIVE, near=found.equilibrium)
        for one in posterior.sample(len(game.players), rng=rng)
    ]
    losses = zip(GAME_REGRETS, regrets(truth, drawn), strict=True)
    return {
        "equilibrium": (found.equilibrium_value, truth.value),
        "value": (found.value, proposed.value),
        "exploitability": (found.exploitability, proposed.exploitability),
        "own value": (given.value, own.value),
        "own exploit.": (given.exploitability, own.exploitability),
    } | {name.removesuffix("_regret"): (getattr(found, name), loss) for name, loss in losses}


def holds(draws: po.Draws, truth: np.ndarray) -> float:
    low, high = draws.interval()
    return float(np.mean((low - 1e-8 <= truth) & (truth <= high + 1e-8)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    for index, (name, case) in enumerate(cases(options.seed).items()):
        shares, widths = defaultdict(list), []
        for run in range(options.runs):
            game = case(rng) if callable(case) else case
            posterior = observed(game, SIZES[run % 2], not callable(case), rng)
            for quantity, (draws, truth) in trial(game, posterior, options.draws, rng).items():
                both = draws, po.Draws(draws.draws)
                shares[quantity].append([holds(one, truth) for one in both])
                if quantity == "equilibrium":
                    widths.append(np.divide(*(np.ptp(one.interval(), axis=0)[0] for one in both)))
        if not index:
            print(" " * 28, *(f"{quantity:>14}" for quantity in shares), " width")
        cells = ("{:.2f} ({:.2f})".format(*np.mean(own, axis=0)) for own in shares.values())
        print(
            f"{name:28}", *(f"{cell:>14}" for cell in cells), f"{np.mean(widths):5.2f}×", flush=True
        )


if __name__ == "__main__":
    main()
