"""Independent truth for continuous models: the glucose optimum, and Gymnasium's own rules."""

import gymnasium
import numpy as np
from scipy import special

GLUCOSE_COEFFICIENTS = (10, 0.9, 0.1, -0.01, 0.0, 0.1, -0.01, -10, -4)  # the paper's β


def glucose_reward(level):
    low, high = np.polyval([-0.005, 0.95, -45], level), np.polyval([-0.0002, 0.022, -0.5], level)
    return np.where(level < 70, low, high)


class GlucoseOptimum:
    """Dynamic programming on a grid.

    The seven entries of a state matter through two numbers: m, the next glucose expected without
    insulin, and u = .1 diet − .01 exercise, which acts once more a step later. With G the next
    glucose, the next m is 10 + .9 G + u + u' − 10 a.
    """

    def __init__(self, horizon):
        self.m, self.u = np.arange(-50, 450.1, 0.5), np.linspace(-4, 4, 33)
        edges = np.r_[-np.inf, (self.u[1:] + self.u[:-1]) / 2, np.inf]
        parts = [(0.16, 1e-9), (0.24, 1.0), (0.24, 0.1), (0.36, np.hypot(1, 0.1))]
        chances = sum(share * np.diff(special.ndtr(edges / sd)) for share, sd in parts)
        noise = np.linspace(-4.5, 4.5, 37)
        weights = np.exp(-(noise**2) / 2) / np.exp(-(noise**2) / 2).sum()
        actions = np.arange(2)[:, None, None, None]
        level = self.m[:, None, None] - 4 * actions + 5 * noise  # [a, m, 1, noise]
        carried = 10 + 0.9 * level + self.u[:, None] - 10 * actions
        values, self.advantages = np.zeros((len(self.m), len(self.u))), []
        for _ in range(horizon):
            shifted = [np.interp(self.m + u, self.m, values[:, k]) for k, u in enumerate(self.u)]
            q = (glucose_reward(level) + np.interp(carried, self.m, chances @ shifted)) @ weights
            values = q.max(axis=0)
            self.advantages.insert(0, q[1] - q[0])

    def __call__(self, states, stage):
        m = 10 + states @ [0.9, 0.1, -0.01, 0, 0.1, -0.01, -10]
        u = states[:, 1:3] @ [0.1, -0.01]
        at = [
            np.rint((x - grid[0]) / (grid[1] - grid[0])).astype(int).clip(0, len(grid) - 1)
            for x, grid in ((m, self.m), (u, self.u))
        ]
        return (self.advantages[stage][at[0], at[1]] > 0).astype(int)


def total_reward(model, policy, subjects, seed):
    """Per subject, over the model's horizon. One seed gives every policy the same subjects."""
    rng, total = np.random.default_rng(seed), 0.0
    states = model.first_states(subjects, rng)
    for stage in range(model.objective.steps):
        step = model.step(states, policy(states, stage), rng)
        states, total = step.next_states, total + step.rewards.mean()
    return total


def episode_rewards(env, agent, episodes, seed, enough=np.inf):
    """Each episode's total in a Gymnasium environment, until one is `enough`."""
    totals = []
    while len(totals) < episodes and not (totals and totals[-1] >= enough):
        state, _ = env.reset(seed=None if totals else seed)
        total, is_over = 0.0, False
        while not is_over:
            action = agent.act(state)
            after, reward, *flags, _ = env.step([action] if env.action_space.shape else action)
            agent.observe(state, action, reward, after, *flags)
            state, total, is_over = after, total + float(reward), any(flags)
        totals.append(total)
    return totals


def pendulum_reward(states, torques, next_states):
    angle = np.arctan2(states[:, 1], states[:, 0])
    return -(angle**2 + 0.1 * states[:, 2] ** 2 + 0.001 * torques**2)


class Harbour(gymnasium.Env):
    """Steer a boat to a round berth that it cannot see, in noise and a tide that may turn."""

    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Box(-1, 1, (2,), float),
        velocity=gymnasium.spaces.Box(-0.2, 0.2, (2,), float),
        tide=gymnasium.spaces.Discrete(2),
    )
    action_space = gymnasium.spaces.Discrete(4)
    thrusts = 0.01 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        place, tide = self.np_random.uniform(-0.8, -0.4, 2), int(self.np_random.integers(2))
        self.state = {"place": place, "velocity": np.zeros(2), "tide": tide}
        return self.state, {}

    def step(self, action):
        place, velocity, tide = self.state.values()
        push = self.thrusts[action] + self.np_random.normal([0.008 * (tide - 0.5), 0], 0.002)
        velocity = 0.9 * velocity + push
        place, tide = (place + velocity).clip(-1, 1), tide ^ (self.np_random.random() < 0.02)
        self.state = {"place": place, "velocity": velocity, "tide": int(tide)}
        return self.state, -1.0, bool(np.hypot(*(place - [0.6, 0.4])) < 0.3), False, {}


def glucose_log(model, patients, days, seed, practice=None):
    """A table of what a clinic would record. By default it gives insulin more often when high."""
    import pandas as pd

    rng, rows = np.random.default_rng(seed), []
    states = model.first_states(patients, rng)
    for day in range(days):
        actions = (practice or usual_practice)(states, rng)
        step = model.step(states, actions, rng)
        columns = dict(zip(("glucose", "diet", "exercise"), states.T, strict=False))
        columns |= {"subject": np.arange(patients), "time": day, "action": actions}
        rows.append(pd.DataFrame(columns | {"reward": step.rewards}))
        states = step.next_states
    return pd.concat(rows, ignore_index=True)


def usual_practice(states, rng):
    return (rng.random(len(states)) < special.expit((states[:, 0] - 130) / 60)).astype(int)
