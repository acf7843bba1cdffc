"""Learning one Poisson rate in a large inventory: CPU time, calls of the function, and memory.

    python benchmarks/parametric.py                  # 500 states, 50 actions, from the function
    python benchmarks/parametric.py --likelihood --states 100000 --actions 4 --demands 12 --rate 3

The prior is a gamma. The drawn rates are checked against a sum over a fine grid.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse, special, stats

import posterity as po


class Inventory:
    """An order arrives at once, as far as there is room. Demand beyond the stock is lost."""

    def __init__(self, states: int, actions: int, demands: int) -> None:
        self.states, self.actions, self.demands, self.calls = states, actions, demands, 0
        self.batch = max(1, demands // actions)  # units in an order of size 1

    def stocked(self, stock: Any, order: Any) -> Any:
        return np.minimum(stock + self.batch * order, self.states - 1)

    def model(self, rate: float) -> tuple[sparse.csr_array, np.ndarray]:
        self.calls += 1
        stock, order = np.divmod(np.arange(self.states * self.actions), self.actions)
        stocked, demand = self.stocked(stock, order), np.arange(self.demands)
        most = np.minimum(stocked, self.demands - 1)[:, None]
        chances = np.where(
            demand < most, stats.poisson.pmf(demand, rate), stats.poisson.sf(demand - 1, rate)
        )
        pairs, sold = np.nonzero(demand <= most)
        entries = chances[pairs, sold], (pairs, stocked[pairs] - sold)
        sales = np.bincount(pairs, entries[0] * sold)
        profit = 4 * sales - 2 * (stocked - stock) - 0.1 * stocked - 10 * (order > 0)
        shape = len(stock), self.states
        return sparse.csr_array(entries, shape), profit.reshape(self.states, self.actions)

    def likelihood(self, stock: Any, order: Any, left: Any, rate: Any) -> np.ndarray:
        stocked = self.stocked(stock, order)
        sold, most = stocked - left, np.minimum(stocked, self.demands - 1)
        exactly = np.exp(special.xlogy(sold, rate) - rate - special.gammaln(sold + 1))
        at_least = np.where(sold > 0, special.gammainc(np.maximum(sold, 1), rate), 1)
        return np.where(sold == most, at_least, exactly) * (sold >= 0) * (sold <= most)


@contextmanager
def measured(name: str, inventory: Inventory) -> Iterator[None]:
    started, calls = time.process_time(), inventory.calls
    yield
    seconds, peak = time.process_time() - started, resource.getrusage(0).ru_maxrss / 1024
    print(f"{name:<34}{seconds:6.1f} s {inventory.calls - calls:5} calls {peak:6.0f} MB at peak")


def run(options: argparse.Namespace, inventory: Inventory) -> None:
    belief, rng = stats.gamma(9, scale=options.rate / 8), np.random.default_rng(0)
    given = {"likelihood": inventory.likelihood, "vectorised": True} if options.likelihood else {}
    task = {"states": inventory.states, "actions": inventory.actions}
    objective = po.AverageReward() if options.average else po.Discounted(0.95)

    def new_prior() -> po.Parametric:
        return po.Parametric(inventory.model, belief, reward_noise="ignore", **given)

    with measured("one call of the function", inventory):
        inventory.model(options.rate)
    with measured("an agent", inventory):
        agent = po.agent("tsde", prior=new_prior(), objective=objective, rng=0, **task)
    steps, stock = [], 0
    with measured(f"{options.steps:,} steps of tsde", inventory):
        for demand in rng.poisson(options.rate, options.steps).clip(max=inventory.demands - 1):
            order = agent.act(stock)
            left = max(int(inventory.stocked(stock, order) - demand), 0)
            agent.observe(stock, order, 0.0, left)
            steps.append((stock, order, left))
            stock = left
    with measured("1,000 draws of the optimal value", inventory):
        found = po.infer(agent.posterior, draws=1000, jobs=1)
    stocks, orders, lefts = np.transpose(steps)
    with measured("the same, from a log alone", inventory):
        posterior = po.Posterior(prior=new_prior(), **task)
        posterior.update(stocks, orders, np.zeros(len(steps)), lefts)
        po.infer(posterior, objective, draws=1000, jobs=1)

    draws = found.parameters["theta"].draws
    rates = draws.mean() + draws.std() * np.linspace(-6, 6, 201)
    logs = [np.log(inventory.likelihood(stocks, orders, lefts, rate)).sum() for rate in rates]
    weights = special.softmax(logs + belief.logpdf(rates))
    mean = weights @ rates
    sd = np.sqrt(weights @ (rates - mean) ** 2)
    print(f"rate: {draws.mean():.4f} ± {draws.std():.4f} drawn, {mean:.4f} ± {sd:.4f} summed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"states": 500, "actions": 50, "demands": 90, "rate": 30, "steps": 10_000}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--likelihood", action="store_true")
    parser.add_argument("--average", action="store_true", help="in place of a discount of .95")
    options = parser.parse_args()
    run(options, Inventory(options.states, options.actions, options.demands))
