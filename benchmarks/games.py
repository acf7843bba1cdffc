"""Equilibria of random games on one thread, construction and certificate included.

Run `make peers`, which gives sgamesolver its own environment, then `python benchmarks/games.py`.
Times are mean CPU time after a warm-up. The peer solves the first few of the same games.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import posterity as po

PEER = Path(__file__).parent.parent / ".peers/games/bin/python"
DISCOUNT = po.Discounted(0.95)
CASES = {  # random_game's arguments, and the target ratio
    "zero-sum, 20 states, 4 × 4": ((20, 4, 2, "zero-sum"), 100),
    "2 players, 5 states, 3 × 3": ((5, 3, 2), 30),
    "3 players, 5 states, 2 × 2 × 2": ((5, 2, 3), 30),
}
OBSERVATIONS, DRAWS = 100, 50  # of each state and joint action; from each game's posterior


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def from_scratch(game: po.Game) -> po.Equilibrium:
    return po.solve(po.Game(game.transitions, game.rewards), DISCOUNT)


def peer_results(python: str, games: list[po.Game]) -> tuple[float, float]:
    """Its mean time, and its worst exploitability by our certificate."""
    with tempfile.TemporaryDirectory() as folder:
        given, found = Path(folder, "games.npz"), Path(folder, "found.npz")
        np.savez(
            given,
            transitions=[game.transitions for game in games],
            rewards=[game.rewards for game in games],
            discount=DISCOUNT.discount,
        )
        subprocess.run(
            [python, Path(__file__).with_name("games_peer.py"), given, found], check=True
        )
        with np.load(found) as results:
            pairs = zip(games, results["policies"], strict=True)
            worst = max(po.evaluate(game, policies).exploitability for game, policies in pairs)
            return results["seconds"].mean(), worst


def time_of_a_draw(game: po.Game, rng: np.random.Generator) -> float:
    """In `infer_game`: a draw, its certified equilibrium, and every value and regret."""
    posterior = po.Posterior(game.states, game.actions, players=game.players, rewards=game.rewards)
    cells = np.arange(game.matrix.size).repeat(rng.multinomial(OBSERVATIONS, game.matrix).ravel())
    states, *actions, successors = np.unravel_index(cells, game.transitions.shape)
    rewards = game.rewards[:, states, *actions].T
    posterior.update(states, np.transpose(actions), rewards, successors)
    seconds, found = timed(partial(po.infer_game, posterior, DISCOUNT, draws=DRAWS, progress=False))
    assert found.failed == 0
    return seconds / DRAWS


def large_games(rng: np.random.Generator) -> dict[str, po.Game]:
    """General-sum games with soccer's 760 states, 5 × 5 actions and discount."""
    soccer = po.soccer()
    goals, pairs = soccer.rewards, soccer.matrix.shape[0]
    moves = np.arange(5) < 4
    efforts = np.array(np.broadcast_arrays(moves[:, None], moves))[:, None]
    places = np.arange(pairs).repeat(2), rng.integers(760, size=2 * pairs)
    scattered = sparse.csr_array((rng.dirichlet([1, 1], pairs).ravel(), places))
    parts = {
        "soccer, conceding costs less": (
            soccer.matrix,
            np.maximum(goals, rng.uniform(0.2, 0.8) * goals),
        ),
        "soccer, moving costs": (soccer.matrix, goals - rng.uniform(0.005, 0.05) * efforts),
        "soccer, noisy rewards": (soccer.matrix, goals + 0.1 * rng.random(goals.shape)),
        "soccer's moves, random rewards": (soccer.matrix, rng.random(goals.shape)),
        "random moves and rewards": (scattered, rng.random(goals.shape)),
    }
    return {name: po.Game(*own, objective=soccer.objective) for name, own in parts.items()}


def time_large_games(count: int, rng: np.random.Generator) -> None:
    po.solve(po.random_game(60))
    sets = [large_games(rng) for _ in range(count)]
    for name in sets[0] if sets else ():
        games = [own[name] for own in sets]
        seconds, found = zip(*(timed(partial(attempt, game)) for game in games), strict=True)
        times = ", ".join(f"{each:.1f}" for each in sorted(seconds))
        solved = [equilibrium.exploitability for equilibrium in found if equilibrium]
        print(f"{name}: {times} s (target 5)")
        print(f"  {len(solved)} of {len(games)} solved, to within {max(solved, default=0):.0e}")


def attempt(game: po.Game) -> po.Equilibrium | None:
    try:
        return po.solve(game)
    except po.ConvergenceError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=PEER, help="a Python that has sgamesolver")
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--peer-games", type=int, default=20)
    parser.add_argument("--large-games", type=int, default=5, help="of each family")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, few = np.random.default_rng(options.seed), slice(options.peer_games)

    for name, (shape, target) in CASES.items() if options.games else ():
        games = [po.random_game(*shape, seed=rng) for _ in range(options.games)]
        from_scratch(games[0])
        seconds, found = zip(*(timed(partial(from_scratch, game)) for game in games), strict=True)
        worst = max(equilibrium.exploitability for equilibrium in found)
        peer, peer_worst = peer_results(options.peer, games[few])
        print(name)
        print(
            f"  posterity    {1e3 * np.mean(seconds):7.2f} ms, exploitability at most {worst:.0e}"
        )
        print(f"  sgamesolver  {1e3 * peer:7.2f} ms, exploitability at most {peer_worst:.0e}")
        print(f"  on its games, {peer / np.mean(seconds[few]):.0f}× as fast (target {target}×)")
        if games[0].kind == "general-sum":
            time_of_a_draw(games[0], rng)
            draw = np.mean([time_of_a_draw(game, rng) for game in games[few]])
            print(f"  each draw    {1e3 * draw:7.2f} ms, {peer / draw:.0f}× as fast (target 20×)")

    po.solve(po.soccer())
    seconds, soccer = timed(lambda: po.solve(po.soccer()))
    print(f"soccer: {seconds:.3f} s (target 0.2), exploitability {soccer.exploitability:.0e}")
    time_large_games(options.large_games, rng)


if __name__ == "__main__":
    main()
