"""Continuous states: planning, learning, speed, coverage and control.

Run `python benchmarks/continuous.py [PART ...]`; all the parts take some 7 minutes on one core.
The planner and the priors were designed on other seeds than these, and not on the harbour.
"""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_NUM_THREADS="1")

import sys
import time
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from continuous_oracles import (
    GLUCOSE_COEFFICIENTS,
    GlucoseOptimum,
    Harbour,
    episode_rewards,
    total_reward,
)

import posterity as po
from posterity.experiments.papers.glucose import OURS, THEIRS


def mean_and_se(values: Any) -> str:
    return f"{np.mean(values):.2f} ({np.std(values, ddof=1) / np.sqrt(len(values)):.2f})"


def planning() -> None:
    """20 plans with known dynamics, against the grid optimum on the same 5,000 patients."""
    for horizon, target in ((30, 0.6), (50, 1.0)):
        model = po.glucose(horizon=horizon)
        best = total_reward(model, GlucoseOptimum(horizon), 5000, seed=0)
        gaps = [best - total_reward(model, po.plan(model, rng=k), 5000, seed=0) for k in range(20)]
        print(
            f"T = {horizon}: optimum {best:.2f}; the planner is behind by {mean_and_se(gaps)}, "
            f"at worst {max(gaps):.2f}; target {target}"
        )


def learning() -> None:
    """100 runs of 70 patients."""
    for horizon, targets in ((30, (-23, -21)), (50, (-31, -26.5))):
        rewards = po.compare(po.glucose(horizon=horizon), OURS, runs=100, jobs=1).reward
        for (name, totals), target in zip(rewards.items(), targets, strict=True):
            print(f"T = {horizon}, {name}: {mean_and_se(totals)}; target {target}")


def speed() -> None:
    """Processor time of a run of 50 steps, after a warm-up."""
    seconds = []
    for agent, objective, runs in (
        (OURS["default"], po.Horizon(50), 20),
        (THEIRS["epsilon-ts"], po.Discounted(0.9), 2),
    ):
        po.compare("glucose", [agent], objective, steps=3, runs=1)
        started = time.process_time()
        po.compare("glucose", [agent], objective, steps=50, runs=runs, jobs=1)
        seconds.append((time.process_time() - started) / runs)
    ours, theirs = seconds
    print(f"default {ours:.2f} s, FQI {theirs:.1f} s: {theirs / ours:.0f} times; target 100")


def coverage() -> None:
    """Of 95% intervals in 100 runs, on the data that Algorithm 1 itself collects."""
    model, covered = po.glucose(horizon=30), {3: [], 30: []}
    told = {"states": model.states, "actions": 2, "rewards": model.rewards}
    for run in range(100):
        rng = np.random.default_rng(run)
        agent = po.agent(
            "epsilon-ts",
            objective=model.objective,
            prior=po.Linear(model.features),
            rng=rng,
            **told,
        )
        states = model.first_states(70, rng)
        for step in range(1, 31):
            seen = model.step(states, agent.act(states), rng)
            agent.observe(*seen)
            states = seen.next_states
            if step in covered:
                table, truth = agent.posterior.parameters(), [*GLUCOSE_COEFFICIENTS, 5.0]
                covered[step].append((table.low <= truth) & (table.high >= truth))
    for step, hits in covered.items():
        shares = np.mean(hits, axis=0)
        print(f"after {step} steps: {shares.mean():.1%}, at least {shares.min():.0%}; target 90%")


class Task(NamedTuple):
    make: Callable[[], gymnasium.Env]
    actions: Any
    solved: float  # the least total of an episode that counts as a success
    seeds: range = range(10)


TASKS = {
    # Seeds 0 to 9 showed a fault here, so after it was mended they could not serve as a test.
    "cartpole": Task(partial(gymnasium.make, "CartPole-v1"), 2, 475, range(10, 20)),
    "acrobot": Task(partial(gymnasium.make, "Acrobot-v1"), 3, -499),
    "mountaincar": Task(partial(gymnasium.make, "MountainCar-v0"), 3, -199),
    "pendulum": Task(partial(gymnasium.make, "Pendulum-v1"), [-2, 0, 2], -400),
    "harbour": Task(lambda: gymnasium.wrappers.TimeLimit(Harbour(), 150), 4, -149),
}


def control(name: str) -> None:
    """The default agent, told nothing, for 30 episodes of each of 10 seeds."""
    task, successes, steps, seconds = TASKS[name], [], 0, 0.0
    po.plan(po.glucose(), po.Horizon(2))  # so that compiling is not timed
    for seed in task.seeds:
        env = gymnasium.wrappers.RecordEpisodeStatistics(limited := task.make())
        objective, started = po.Horizon(limited._max_episode_steps), time.process_time()
        told = {"states": env.observation_space, "actions": task.actions, "objective": objective}
        totals = episode_rewards(env, po.agent(rng=seed, **told), 30, seed)
        steps, seconds = steps + sum(env.length_queue), seconds + time.process_time() - started
        successes.append(np.array(totals) >= task.solved)
        print(f"  seed {seed}: {np.round(totals).astype(int).tolist()}", flush=True)
    first = [own.argmax() + 1 if own.any() else np.inf for own in successes]
    after = np.concatenate([own[own.argmax() + 1 :] for own in successes])
    print(
        f"first success: median episode {np.median(first)}, at worst {max(first)}; target 10\n"
        f"failures: {np.sum(~after)} of {len(after)} after it, and "
        f"{np.sum(~np.array(successes)[:, 10:])} of 200 after the tenth; target 1 in 20\n"
        f"{steps / seconds:.0f} steps a second, with the environment's own; target 1,000"
    )


PARTS = {part.__name__: part for part in (planning, learning, speed, coverage)}
PARTS |= {name: update_wrapper(partial(control, name), control) for name in TASKS}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name]()
