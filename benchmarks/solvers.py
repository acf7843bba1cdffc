"""Exact solves at discount .99 on one thread, construction included, beside QuantEcon.

Run `python benchmarks/solvers.py`. Each time is the best of several after a warm-up. QuantEcon's is
the better of its policy iteration and its modified policy iteration, which stops within 1e-3.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

import posterity as po

DISCOUNT = 0.99
LARGEST_DIRECT_SOLVE = 10_000  # states; beyond it the peer's sparse LU fills in and takes hours


def cases() -> Iterator[tuple[str, int, Any, np.ndarray]]:
    """Each case's name, target ratio, transitions and rewards."""
    rng = np.random.default_rng(0)

    def dense(*shape: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.dirichlet(np.ones(shape[-2]), shape), rng.random(shape)

    yield "5,000 models of 10 × 5", 20, *dense(5000, 10, 5)
    yield "200 models of 100 × 10", 2, *dense(200, 100, 10)
    river = po.riverswim(500)
    yield "RiverSwim, 500 states", 2, river.transitions.copy(), river.rewards.copy()
    yield "dense 1,000 × 10", 2, *dense(1000, 10)
    states, pairs = 100_000, 500_000
    at = np.repeat(np.arange(pairs), 10), rng.integers(states, size=10 * pairs)
    matrix = sparse.csr_array((rng.dirichlet(np.ones(10), pairs).ravel(), at), (pairs, states))
    yield "sparse 100,000 × 5, 10 successors", 2, matrix, rng.random((states, 5))


def ours(transitions: Any, rewards: np.ndarray) -> np.ndarray:
    return po.solve(po.MDP(transitions, rewards), po.Discounted(DISCOUNT), jobs=1).values


def theirs(method: str, transitions: Any, rewards: np.ndarray) -> np.ndarray:
    if rewards.ndim == 3:
        return np.array([theirs(method, *each) for each in zip(transitions, rewards, strict=True)])
    if sparse.issparse(transitions):
        pairs = np.divmod(np.arange(rewards.size), rewards.shape[1])
        model = DiscreteDP(rewards.ravel(), transitions, DISCOUNT, *pairs)
    else:
        model = DiscreteDP(rewards, transitions, DISCOUNT)
    return model.solve(method, max_iter=10_000).v


def timed(solve: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    values = solve()
    return 1000 * min(timeit.repeat(solve, timer=time.process_time, number=1, repeat=5)), values


def main() -> None:
    print("| Model | posterity, ms | QuantEcon, ms | Its better method | Ratio | Target |")
    print("|---|--:|--:|---|--:|--:|")
    for name, target, *model in cases():
        our_time, values = timed(partial(ours, *model))
        methods = ["mpi", "pi"] if values.shape[-1] <= LARGEST_DIRECT_SOLVE else ["mpi"]
        times = {}
        for method in methods:
            times[method], their_values = timed(partial(theirs, method, *model))
            np.testing.assert_allclose(values, their_values, rtol=0, atol=1e-3)
        method, their_time = min(times.items(), key=lambda entry: entry[1])
        print(
            f"| {name} | {our_time:.1f} | {their_time:.1f} | {method.upper()} "
            f"| {their_time / our_time:.1f}× | {target}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
