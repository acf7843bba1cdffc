"""The posterior of policies' values, by simulation.

A drawn model meets the same random numbers as the mean model, so a few paths tell how far their
values differ. The mean model's own value is found once, from many paths. The Monte Carlo error that
is left is measured path by path, apart from the spread of the posterior.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from posterity._core.blas import one_blas_thread
from posterity._core.errors import whole_number
from posterity._core.randomness import stream
from posterity._core.work import tracked_job
from posterity.agents.cohort import planned_draws
from posterity.inference.draws import Draws
from posterity.inference.misfit import misfit
from posterity.inference.result import Inference, value_by_repeating
from posterity.inference.ties import BIAS_PER_GAP
from posterity.inference.trust import too_few_uses
from posterity.mdp.continuous import Chooser, Policy, Simulator, chooser, returns, rollout_steps
from posterity.mdp.objectives import Objective, discount_of
from posterity.posteriors.posterior import Prior
from posterity.posteriors.regression import RegressionPosterior
from posterity.posteriors.widened import widened
from posterity.solvers.approximate import checked_planner

DRAWS = 200
PATHS = 400
MAX_KEPT = 100_000_000  # draws × paths
_MORE_PATHS = 50  # times as many, in the mean model
_COMMON_SEEDS = 20  # which the draws take in turn, so that their errors do not all lean one way

Choosers = Mapping[str, Callable[[int], Chooser]]  # by name, and then by draw; −1 is the mean's


class Simulated(NamedTuple):
    """Total rewards along paths."""

    central: np.ndarray  # [path], in the mean model
    changes: np.ndarray  # [draw, path], from the mean model to each draw
    shifts: np.ndarray  # [draw], from doubt about where subjects start

    def minus(self, other: "Simulated") -> "Simulated":
        return Simulated(*map(np.subtract, self, other))

    @property
    def draws(self) -> Draws:
        return Draws(self.central.mean() + self.changes.mean(axis=1) + self.shifts)

    def value_under(self, prior: Prior) -> Draws:
        """Errors in a fitted function shift a value on average, where it is curved in them.

        The mean model has that bias once and a draw has it twice, as in the basic bootstrap.
        """
        if getattr(prior, "noise_sd", None):  # the paper's fixed prior is taken at its word
            return self.draws
        bias = 2 * float(self.changes.mean())
        return Draws(self.draws.draws, below=max(bias, 0), above=max(-bias, 0))

    @property
    def error(self) -> float:
        """The Monte Carlo standard error of one draw."""
        within = self.changes.var(axis=1, ddof=1).mean() / self.changes.shape[1]
        return float(np.sqrt(self.central.var(ddof=1) / len(self.central) + within))


@dataclass(frozen=True, eq=False, repr=False)
class Biased(Draws):
    """Draws that may lean one way. Their interval also takes in that of some `corrected` ones."""

    corrected: np.ndarray

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        ends = *super().interval(level), *Draws(self.corrected).interval(level)
        return min(ends), max(ends)


class Valued(NamedTuple):
    plan: Policy  # for the mean model
    by_name: dict[str, Simulated]  # the policies given; "learned", which is `plan`; and "replanned"

    def shortfall(self, name: str) -> tuple[Draws, Draws]:
        """In each draw, the best value of any policy tried, and how far `name` falls below it."""
        best = np.max([simulated.draws.draws for simulated in self.by_name.values()], axis=0)
        return Draws(best), Draws(best - self.by_name[name].draws.draws)

    def optimum(self, name: str, prior: Prior) -> tuple[Draws, Draws]:
        """`shortfall`, with intervals whose lower limits come from one plan.

        Every draw finds states in which another action seems better, even if in truth none is.
        """
        optimal, regret = self.shortfall(name)
        bias = BIAS_PER_GAP * self.shortfall("learned")[1].mean
        achieved = self.by_name["learned"].draws.draws - bias
        least = np.maximum(achieved - self.by_name[name].draws.draws, 0)
        above = self.by_name["learned"].value_under(prior).above  # it is at least that plan's value
        return Biased(optimal.draws, achieved, above=above), Biased(regret.draws, least)


def simulate_values(
    posterior: RegressionPosterior,
    objective: Objective,
    policies: Choosers,
    starts: np.ndarray,
    *,
    starts_are_a_sample: bool,
    draws: int | None,
    paths: int | None,
    planner: Any,
    seed: int,
    progress: bool | None,
) -> Valued:
    draws = whole_number("draws", DRAWS if draws is None else draws, least=2)
    paths = whole_number("paths", PATHS if paths is None else paths, least=2, most=20_000)
    whole_number("draws × paths", draws * paths, most=MAX_KEPT)
    steps, rng = rollout_steps(objective), stream(whole_number("seed", seed, least=0))
    many, *few = rng.integers(2**63, size=1 + min(_COMMON_SEEDS, draws))

    def totals(model: Simulator, choose: Chooser, count: int, common_seed: int) -> np.ndarray:
        return returns(model, choose, count, steps, discount_of(objective), common_seed)

    with tracked_job("Simulating", draws, progress) as job:
        planned = planned_draws(posterior, objective, checked_planner(planner), starts, rng)
        mean, plan = next(planned)
        policies = {**policies, "learned": lambda _: plan.choose}
        central = {n: totals(mean, of(-1), paths * _MORE_PATHS, many) for n, of in policies.items()}
        before = {n: [totals(mean, of(-1), paths, s) for s in few] for n, of in policies.items()}
        central["replanned"], before["replanned"] = central["learned"], before["learned"]
        changes = {name: np.empty((draws, paths)) for name in central}
        for draw, (model, replanned) in enumerate(itertools.islice(planned, draws)):
            choosers, turn = {name: of(draw) for name, of in policies.items()}, draw % len(few)
            for name, choose in (choosers | {"replanned": replanned.choose}).items():
                changes[name][draw] = totals(model, choose, paths, few[turn]) - before[name][turn]
            job.report(1)

    shifts = np.zeros((len(central), draws))
    if starts_are_a_sample:
        began = mean.first_states(paths * _MORE_PATHS, np.random.default_rng(many))
        shifts = _bootstrap_starts(began, np.array(list(central.values())), draws, rng)
    by_name = {
        n: Simulated(central[n], changes[n], s) for n, s in zip(central, shifts, strict=True)
    }
    return Valued(plan, by_name)


def _bootstrap_starts(
    began: np.ndarray, totals: np.ndarray, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """`[policy, draw]`: how a Bayesian bootstrap of the first states moves the mean of `totals`."""
    _, start = np.unique(began, axis=0, return_inverse=True)
    weights = (rng.exponential(size=start.max() + 1)[start] for _ in range(draws))
    return np.transpose([totals @ w / w.sum() - totals.mean(axis=1) for w in weights])


@one_blas_thread
def infer_by_rollouts(
    posterior: RegressionPosterior, objective: Objective, policy: Any, start: Any, **options: Any
) -> Inference:
    """`options` are those of `simulate_values`."""
    policies = {} if policy is None else {"given": lambda _: chooser(posterior.space, policy)}
    starts = posterior.starts(start)
    valued = simulate_values(
        widened(posterior),
        objective,
        policies,
        starts,
        starts_are_a_sample=start is None,
        **options,
    )
    best, given = valued.by_name["replanned"], valued.by_name.get("given")
    optimal, regret = valued.optimum("learned" if given is None else "given", posterior.prior)
    errors = {"optimal_value": best.error}
    if given is not None:
        errors |= {"value": given.error, "regret": best.minus(given).error}
    reason = too_few_uses(posterior) or misfit(posterior)
    again = partial(infer_by_rollouts, posterior, objective, start=start, **options)
    return Inference(
        posterior,
        objective,
        dict.fromkeys(errors, reason) if reason else {},
        partial(value_by_repeating, again),
        optimal_value=optimal,
        value=None if given is None else given.value_under(posterior.prior),
        regret=None if given is None else regret,
        plan=valued.plan,
        monte_carlo_error=errors,
    )
