"""Regret of a study's default model on simulated micro-randomised trials.

    python benchmarks/trials.py [tuning | other | mediated | lasting | null] [seeds] [first seed]
    python benchmarks/trials.py speed | coverage | planning

People join in weekly waves and have two decisions a day, and the model is refitted each night.
Action 0 is to do nothing, and is forced when a person is unavailable. Context and rewards are
sometimes missing. Regret is 0 for an oracle that keeps to the floor, and 1 for uniform
randomisation. The model's constants were chosen on `TUNING`, with seeds from 100 to 199, and
`OTHER` played no part in that, but for "wear-out". Effects that never fade were developed on it
and on a copy with over twice the cost, with the same seeds. `LASTING` checks them, and chose no
constant. Effects through the context were developed on `MEDIATED`, with seeds from 300.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

import posterity as po
from posterity.mdp.objectives import Horizon
from posterity.mdp.task import Task, state_space
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.mixed.allocation import NO_DOSE, Allocation, drawn_actions, next_dose
from posterity.posteriors.mixed.prior import MixedEffects

Array = np.ndarray
Truth = dict[str, Array]  # each is [person, t]: the context, a hidden spell, and traits u, v and w
Policy = Callable[["Cohort", Array, Array], Array]  # people and their steps, to probabilities

PER_DAY = 2
CONTEXT = {
    "steps": "number",
    "mood": "number",
    "progress": "number",
    "place": ["home", "work", "other"],
    "slot": ["morning", "evening"],
}
FEWER = {name: CONTEXT[name] for name in ("steps", "mood", "place")}
MISSING = {"steps": 0.1, "mood": 0.25, "place": 0.1, "reward": 0.1}
DOSES = np.linspace(0, 1, 21)


class Design(NamedTuple):
    people: int
    decisions: int  # for each person
    per_week: int  # people recruited
    actions: int = 2
    floor: float = 0.1


def linear_baseline(x: Truth) -> Array:
    return 0.5 * x["w"] + 0.4 * x["steps"] + 0.2 * x["mood"] - 0.2 * (x["place"] == 1)


def normal(mean: Array, z: Array, uniform: Array) -> Array:
    return mean + 0.8 * z


def binary(mean: Array, z: Array, uniform: Array) -> Array:
    return 1.0 * (uniform < mean)


def zero_inflated(mean: Array, z: Array, uniform: Array) -> Array:
    return (uniform < 0.7) * mean / 0.7 * np.exp(0.7 * z - 0.245)


def wild(mean: Array, z: Array, uniform: Array) -> Array:
    return mean + 0.7 * z * np.where(uniform < 0.02, 100, 1)


def counts(mean: Array, z: Array, uniform: Array) -> Array:
    from scipy import stats

    return stats.poisson.ppf(uniform, mean.clip(0.01) * np.exp(0.5 * z - 0.125))


def exponential(decay: float) -> Callable[[Array], Array]:
    return lambda past: past @ ((1 - decay) * decay ** np.arange(past.shape[1]))


@dataclass(frozen=True)
class Trial:
    """Mean reward = baseline + effect * (1 - habituation * dose) - burden * dose.

    The dose is hidden. It is a function of whether each past decision was treated, latest first: by
    default a share that is weighted by `decay`. If `is_mediated`, the burden works by changing the
    person's steps, which the study sees.
    """

    name: str
    design: Design
    effects: Callable[[Truth], list[Array]]  # of each action but 0
    baseline: Callable[[Truth], Array] = linear_baseline
    noise: Callable[[Array, Array, Array], Array] = normal
    habituation: float = 0.0
    burden: float = 0.0
    decay: float = 0.85
    dose: Callable[[Array], Array] | None = None
    is_mediated: bool = False

    def null(self) -> "Trial":
        """The same people and noise, where no action has any effect, now or later."""
        count = self.design.actions - 1
        return replace(self, effects=lambda x: [0 * x["u"]] * count, burden=0.0)


class Cohort:
    """One run's people. All chance is drawn at the start, so policies meet the same luck."""

    def __init__(self, trial: Trial, seed: int) -> None:
        rng, shape = np.random.default_rng(seed), trial.design[:2]
        people, t = shape[0], np.broadcast_to(np.arange(shape[1]), shape)
        x: Truth = {name: np.broadcast_to(rng.normal(size=(people, 1)), shape) for name in "uvw"}
        for name, memory in (("steps", 0.3), ("mood", 0.6), ("spell", 0.95)):
            x[name] = path = rng.normal(size=shape)
            for at in range(1, shape[1]):
                path[:, at] = memory * path[:, at - 1] + np.sqrt(1 - memory**2) * path[:, at]
        x["place"] = rng.choice(3, shape, p=[0.5, 0.3, 0.2])
        x["slot"], x["progress"] = t % PER_DAY, t / (shape[1] - 1)
        self.trial, self.baseline = trial, trial.baseline(x)
        self.effects = np.stack([np.zeros(shape), *trial.effects(x)], axis=-1)
        self.available = rng.random(shape) < np.where(x["place"] == 2, 0.6, 0.85)
        self.missing = {name: rng.random(shape) < share for name, share in MISSING.items()}
        self.z, (self.uniform, self.coin) = rng.normal(size=shape), rng.random((2, *shape))
        seen = [np.where(self.missing.get(name, False), np.nan, x[name]) for name in CONTEXT]
        self.contexts, self.untreated_steps = np.stack(seen, axis=-1), seen[0]
        self.starts = np.arange(people) // trial.design.per_week * 7 * PER_DAY

    def mean_reward(self, policy: Policy) -> float:
        """Run the trial. The mean is of true means, so that reward noise does not blur it."""
        trial, shape, total = self.trial, self.available.shape, 0.0
        self.actions, self.rewards = np.zeros(shape, int), np.zeros(shape)
        self.probabilities, past = np.zeros(self.effects.shape), np.zeros(shape)
        for clock in range(self.starts[-1] + shape[1]):
            self.clock, steps = clock, clock - self.starts
            who = np.flatnonzero((steps >= 0) & (steps < shape[1]))
            at = who, steps[who]
            self.dose = (trial.dose or exponential(trial.decay))(past[who])
            if trial.is_mediated:  # 0.4 is the slope in `linear_baseline`
                self.contexts[*at, 0] = self.untreated_steps[at] - trial.burden * self.dose / 0.4
            self.gains = self.effects[at] * (1 - trial.habituation * self.dose[:, None])
            means = self.gains + (self.baseline[at] - trial.burden * self.dose)[:, None]
            chances = policy(self, *at)
            chances[~self.available[at]] = np.eye(trial.design.actions)[0]
            self.actions[at] = actions = drawn_actions(chances, self.coin[at])
            rewards = trial.noise(means[range(len(who)), actions], self.z[at], self.uniform[at])
            self.rewards[at] = np.where(self.missing["reward"][at], np.nan, rewards)
            self.probabilities[at], total = chances, total + (chances * means).sum()
            past[who] = np.column_stack([actions > 0, past[who, :-1]])
        return total / past.size

    def fitted(self) -> Allocation:
        """The default model's allocation, from the decisions before now."""
        design = self.trial.design
        task = Task(state_space(CONTEXT, design.actions), Horizon(design.decisions))
        who, t = at = np.nonzero(np.arange(design.decisions) < (self.clock - self.starts)[:, None])
        states, posterior = self.contexts[at], MixedEffects().posterior(task)
        seen = Trajectories(task.space, states, self.actions[at], self.rewards[at], states, t < 0)
        known = {"subjects": who, "steps": t, "action_probabilities": self.probabilities[at]}
        posterior.add(replace(seen, **known))
        return posterior.allocation()


def uniform(cohort: Cohort, who: Array, steps: Array) -> Array:
    return np.full(cohort.gains.shape, 1 / cohort.trial.design.actions)


class Default:
    def __init__(self, design: Design) -> None:
        self.doses, self.floor = np.tile(NO_DOSE, (design.people, 1)), design.floor

    def __call__(self, cohort: Cohort, who: Array, steps: Array) -> Array:
        if cohort.clock % PER_DAY == 0:
            self.allocation = cohort.fitted()
        last = np.where(steps > 0, cohort.actions[who, steps - 1], 0)
        self.doses[who] = next_dose(self.doses[who], last)
        contexts = cohort.contexts[who, steps]
        return self.allocation.probabilities(who, steps, contexts, self.doses[who], self.floor)


def best_at_cost(cohort: Cohort, costs: Array) -> Array:
    """Within the floor, the action whose true effect now most exceeds the cost of treating."""
    _, _, _, actions, floor = cohort.trial.design
    best = (cohort.gains - costs[:, None] * (np.arange(actions) > 0)).argmax(axis=1)
    return floor + (1 - actions * floor) * np.eye(actions)[best]


def planning_oracle(cohort: Cohort) -> Policy:
    """Plans over a grid of doses, taking later contexts as independent draws of the person's."""
    trial, design = cohort.trial, cohort.trial.design
    costs = np.zeros((*design[:2], len(DOSES)))  # later reward lost by treating
    effects = np.moveaxis(cohort.effects[:, ::3], -1, 0)[..., None]
    now, value = effects * (1 - trial.habituation * DOSES), costs[:, 0].copy()
    rest, treat = (
        np.array([np.interp(trial.decay * DOSES + rise, DOSES, row) for row in np.eye(len(DOSES))])
        for rise in (0, 1 - trial.decay)
    )
    for t in reversed(range(design.decisions if trial.burden or trial.habituation else 0)):
        costs[:, t] = value @ (rest - treat)
        gain = now - np.multiply.outer(np.arange(design.actions) > 0, costs[:, t, None])
        best = design.floor * gain.sum(axis=0) + (1 - design.floor * len(gain)) * gain.max(axis=0)
        best *= cohort.available[:, ::3, None]
        value = value @ rest + best.mean(axis=1) - trial.burden * DOSES

    def policy(cohort: Cohort, who: Array, steps: Array) -> Array:
        rows = zip(cohort.dose, costs[who, steps], strict=True)
        return best_at_cost(cohort, np.array([np.interp(dose, DOSES, row) for dose, row in rows]))

    return policy


def oracle_reward(cohort: Cohort) -> float:
    """For a dose of another form, the oracle uses the constant cost that is best in hindsight."""
    if cohort.trial.dose is None:
        return cohort.mean_reward(planning_oracle(cohort))
    return max(
        cohort.mean_reward(lambda c, who, _, cost=cost: best_at_cost(c, np.full(len(who), cost)))
        for cost in np.linspace(-0.3, 0.5, 17)
    )


def regret(trial: Trial, seed: int) -> float:
    cohort = Cohort(trial, seed)
    best, reward = oracle_reward(cohort), cohort.mean_reward(Default(trial.design))
    return (best - reward) / (best - cohort.mean_reward(uniform))


def null_share(trial: Trial, seed: int) -> float:
    """The share of choices that are to treat, where nothing matters."""
    cohort = Cohort(trial.null(), seed)
    cohort.mean_reward(Default(trial.design))
    return (cohort.actions[cohort.available] > 0).mean()


def _curved(x: Truth) -> Array:
    curve = 0.5 * np.tanh(2 * x["steps"]) + 0.25 * np.abs(x["mood"]) + 0.3 * x["w"]
    return 0.35 + 0.5 * np.exp(curve + 0.6 * np.exp(-4 * x["progress"]) - 0.3 * x["slot"])


def _messages(x: Truth) -> list[Array]:
    return [
        0.02 + 0.09 * np.tanh(x["steps"]),
        0.12 * (x["place"] == 0) - 0.05,
        0.01 - 0.06 * np.tanh(x["mood"]) + 0.08 * np.tanh(x["u"]),
    ]


def _helpful(x: Truth) -> list[Array]:
    return [0.22 + 0.14 * x["mood"] + 0.06 * x["u"] - 0.1 * x["slot"]]


def _drifting(x: Truth) -> Array:
    return linear_baseline(x) + 0.4 * x["spell"]


TUNING = (
    Trial(
        "homogeneous",
        Design(60, 120, 15),
        lambda x: [0.12 + 0.12 * x["steps"] - 0.25 * (x["place"] == 1)],
    ),
    Trial(
        "heterogeneous",
        Design(80, 140, 16),
        lambda x: [0.08 + 0.2 * x["u"] + (0.08 + 0.12 * x["v"]) * x["mood"]],
    ),
    Trial(
        "clusters",
        Design(40, 200, 10),
        lambda x: [np.where(x["u"] > 0, 0.25, -0.25) + 0.05 * x["steps"]],
    ),
    Trial(
        "habituation",
        Design(80, 180, 20),
        lambda x: [0.25 + 0.15 * x["steps"] + 0.1 * (x["place"] == 0)],
        habituation=0.5,
        burden=0.25,
    ),
    Trial(
        "nonlinear",
        Design(100, 120, 20),
        lambda x: [0.3 - 0.35 * x["progress"] - 0.2 * x["slot"] + 0.08 * np.tanh(x["mood"])],
        baseline=_curved,
        noise=zero_inflated,
    ),
    Trial(
        "four-actions",
        Design(120, 90, 30, actions=4, floor=0.05),
        _messages,
        baseline=lambda x: 0.2 + 0.55 / (1 + np.exp(-2 * linear_baseline(x))),
        noise=binary,
    ),
)


def _total(past: Array) -> Array:
    return past.sum(axis=1) / 100


def _harmful(x: Truth) -> list[Array]:
    return [-0.12 + 0.1 * x["steps"]]


def _sloping(rise: float) -> Callable[[Truth], Array]:
    return lambda x: linear_baseline(x) + rise * x["progress"]


_USUAL = Design(80, 140, 20)
OTHER = (
    Trial("last-week", _USUAL, _helpful, burden=0.35, dose=lambda past: past[:, :14].mean(axis=1)),
    Trial("rebound", _USUAL, _helpful, burden=0.25, dose=lambda past: past[:, 0]),
    Trial("two-days-on", _USUAL, _helpful, burden=0.3, dose=lambda past: past[:, 3:5].mean(axis=1)),
    Trial(
        "threshold", _USUAL, _helpful, burden=0.3, dose=lambda past: past[:, :6].sum(axis=1) >= 4
    ),
    Trial("wear-out", _USUAL, _helpful, burden=0.5, dose=_total),
    Trial(
        "habit-forming",
        _USUAL,
        lambda x: [-0.08 + 0.1 * x["steps"]],
        burden=-0.3,
        dose=lambda past: past[:, :10].mean(axis=1),
    ),
    Trial("hidden-spells", _USUAL, lambda x: [0.15 * x["steps"] + 0.1 * x["u"]], _drifting),
    Trial("wild-values", _USUAL, lambda x: [0.05 - 0.15 * x["mood"]], noise=wild),
    Trial(
        "counts",
        _USUAL,
        lambda x: [0.25 * np.tanh(x["steps"]) + 0.15 * np.tanh(x["v"])],
        baseline=lambda x: 0.4 + np.exp(0.7 * linear_baseline(x)),
        noise=counts,
    ),
)
MEDIATED = (
    Trial("cost-by-context", _USUAL, _helpful, burden=0.3, decay=0.7, is_mediated=True),
    Trial(
        "gain-by-context",
        _USUAL,
        lambda x: [-0.08 + 0.1 * x["mood"]],
        burden=-0.25,
        decay=0.3,
        is_mediated=True,
    ),
)
LASTING = (
    Trial("smaller-cost", _USUAL, _helpful, burden=0.3, dose=_total),
    Trial("larger-cost", _USUAL, _helpful, burden=0.8, dose=_total),
    Trial("short-trial", Design(120, 60, 40), _helpful, burden=1.2, dose=_total),
    Trial("long-trial", Design(50, 280, 10), _helpful, burden=0.25, dose=_total),
    Trial("one-wave", Design(80, 140, 80), _helpful, burden=0.5, dose=_total),
    Trial("few-people", Design(30, 140, 10), _helpful, burden=0.5, dose=_total),
    Trial("lasting-gain", _USUAL, _harmful, burden=-0.5, dose=_total),
    # Rewards drift as they would under a lasting effect, but whatever is done.
    Trial("unrelated-fall", _USUAL, _helpful, _sloping(-0.4)),
    Trial("unrelated-rise", _USUAL, _harmful, _sloping(0.4)),
)


def speed() -> None:
    cohort = Cohort(replace(TUNING[1], design=Design(1000, 100, 1000)), 0)
    cohort.mean_reward(uniform)
    cohort.clock += 1
    times = [time.process_time()]
    for _ in range(5):
        allocation = cohort.fitted()
        times.append(time.process_time())
    print(f"An update of 1,000 people × 100 decisions: {np.median(np.diff(times)):.2f} s")
    context, dose = cohort.contexts[3, 50].tolist(), NO_DOSE.tolist()
    for _ in range(10_000):
        allocation.of_decision(3, 50, context, dose, 0.1)
    print(f"A decision's probabilities: {(time.process_time() - times[-1]) * 100:.0f} µs")


def coverage() -> None:
    """Of `Study.effects`, under the default design, where nothing matters."""
    study = po.Study.create(None, context=FEWER, actions=2, decisions=60)
    print(po.simulate_study(study, subjects=40, effect=0, runs=1000).summary().T)


def planning(runs: int = 200) -> None:
    """The time by the clock, on every core, of simulating 80 people × 140 decisions."""
    for rule in ("auto", "manual"):
        study = po.Study.create(None, context=FEWER, actions=2, decisions=140, update_every=rule)
        started = time.perf_counter()
        found = po.simulate_study(study, subjects=80, effect=0.05, runs=runs)
        print(f"{found}\nUpdates {rule}: {time.perf_counter() - started:.0f} s\n")


def main(which: str = "tuning", seeds: str = "20", first: str = "0") -> None:
    if other := {"speed": speed, "coverage": coverage, "planning": planning}.get(which):
        return other()
    score, means = null_share if which == "null" else regret, []
    for trial in {"other": OTHER, "mediated": MEDIATED, "lasting": LASTING}.get(which, TUNING):
        found = [score(trial, int(first) + seed) for seed in range(int(seeds))]
        means.append(np.mean(found))
        error = np.std(found, ddof=1) / np.sqrt(len(found))
        print(f"{trial.name:15} {means[-1]:.3f} ± {error:.3f}", flush=True)
    return print(f"Geometric mean  {np.exp(np.log(means).mean()):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
