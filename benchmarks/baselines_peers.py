"""Run a peer's agent on the model in an .npz. `baselines.py` runs this in the peer's Python.

It prints each run's regret, and the CPU seconds of them all, as JSON.
"""

import json
import sys
import time
from typing import Any

import numpy as np


class Simulator:
    """Steps the model, and adds up V* − Q* along the path.

    The peers give a tie to the first action, so each run numbers a state's actions at random.
    """

    def __init__(self, model: dict[str, np.ndarray], seed: int) -> None:
        self.rewards, self.gaps = model["rewards"], model["gaps"]
        self.cumulative = model["transitions"].cumsum(axis=-1)
        self.is_bernoulli, self.rng = bool(model["is_bernoulli"]), np.random.default_rng(seed)
        self.actions = self.rng.random(self.rewards.shape).argsort(axis=1).tolist()
        self.state, self.stage, self.regret = 0, 0, 0.0

    def reset(self) -> tuple[int, dict[str, Any]]:
        self.state = self.stage = 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        pair = self.state, self.actions[self.state][action]
        self.regret += self.gaps[self.stage % len(self.gaps)][pair]
        reward = self.rewards[pair]
        reward = float(self.rng.random() < reward) if self.is_bernoulli else reward
        self.state = int(self.cumulative[pair][:-1].searchsorted(self.rng.random(), "right"))
        self.stage += 1
        return self.state, reward, False, False, {}


def rlberry_agent(name: str, env: Any, horizon: int, seed: int) -> Any:
    from rlberry import agents

    class FreshBonuses(agents.UCBVIAgent):
        """rlberry lowers a pair's bonus only at the stage of the visit. This does so at all."""

        def _update(self, state: int, action: int, *others: Any) -> None:
            super()._update(state, action, *others)
            for stage in range(self.horizon):
                bonus = self._compute_bonus(self.N_sa[state, action], stage)
                self.B_sa[stage, state, action] = bonus

    shared = {"copy_env": False, "seeder": seed}
    if name == "QLAgent":
        agent = agents.QLAgent(env, exploration_type="epsilon", exploration_rate=0.1, **shared)
    else:
        kind = FreshBonuses if name == "UCBVIAgent, mended" else getattr(agents, name)
        agent = kind(env, horizon=horizon, **shared)
    agent.set_writer(None)
    return agent


def run_rlberry(name: str, simulator: Simulator, steps: int, seed: int, own: bool = False) -> None:
    """On the simulator or, if `own`, on rlberry's own, which does not give the regret."""
    from rlberry.envs import FiniteMDP

    # rlberry wants rows that sum to 1 within 1e-15, and multiples of 2^-40 add up exactly.
    cumulative = np.round(simulator.cumulative * 2**40) / 2**40
    env = FiniteMDP(simulator.rewards, np.diff(cumulative, prepend=0))
    env.reward_range, horizon = (0, 1), len(simulator.gaps)
    if not own:
        env.reset, env.step = simulator.reset, simulator.step
    rlberry_agent(name, env, horizon, seed).fit(steps // horizon)


def run_statisticalrl(name: str, simulator: Simulator, steps: int, seed: int) -> None:
    from statisticalrl_learners.MDPs_discrete import IMED_RL, KLUCRL, UCRL3

    shape = simulator.rewards.shape
    with_delta = {"UCRL3": UCRL3.UCRL3, "KLUCRL": KLUCRL.KLUCRL}
    agent = with_delta[name](*shape, delta=0.05) if name in with_delta else IMED_RL.IMEDRL(*shape)
    agent.reset(simulator.state)
    for _ in range(steps):
        state = simulator.state
        action = agent.play(state)
        next_state, reward, *_ = simulator.step(action)
        agent.update(state, action, reward, next_state)


def main() -> None:
    library, name, file = sys.argv[1:4]
    steps, runs = map(int, sys.argv[4:])
    run, model = run_rlberry if library == "rlberry" else run_statisticalrl, dict(np.load(file))
    run(name, Simulator(model, 0), 40, 0)  # imports and compiles
    simulators, started = [Simulator(model, seed) for seed in range(runs)], time.process_time()
    for seed, simulator in enumerate(simulators):
        np.random.seed(seed)  # noqa: NPY002 (the peers draw from it)
        run(name, simulator, steps, seed)
    found = {"regret": [simulator.regret for simulator in simulators]}
    seconds = {"seconds": (time.process_time() - started) / runs}
    if library == "rlberry":
        started = time.process_time()
        for seed in range(3):
            run_rlberry(name, Simulator(model, seed), steps, seed, own=True)
        seconds["own_seconds"] = (time.process_time() - started) / 3
    print(json.dumps(found | seconds))


if __name__ == "__main__":
    main()
