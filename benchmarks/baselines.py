"""Check the baselines against rlberry and statisticalrl, and print a Markdown table.

    make baselines

Each row gives the mean regret ± its standard error after 10,000 steps, and steps a CPU second on
one thread. Ours is timed through `compare`, so with its set-up. rlberry is timed on its own
simulator and, in brackets, on our quicker one. It takes about five minutes.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from simulation import ONE_THREAD, python

import posterity as po

STEPS, OUR_RUNS = 10_000, 100
LARGE = "100 × 10"  # with a fifth of the runs, and only beside rlberry's agents for a horizon
MODELS = {
    "RiverSwim": po.riverswim(),
    "10 × 5": po.random_mdp(10, 5),
    LARGE: po.random_mdp(100, 10),
}
EPISODIC, CONTINUING = po.Horizon(20), po.AverageReward()
CASES = [  # our agent, the objective, the peer, and as many runs as its speed allows
    ("ucbvi", EPISODIC, "rlberry", "UCBVIAgent", 20),
    ("ucbvi", EPISODIC, "rlberry", "UCBVIAgent, mended", 10),
    ("rlsvi", EPISODIC, "rlberry", "RLSVIAgent", 20),
    ("optimistic-q", EPISODIC, "rlberry", "OptQLAgent", 20),
    ("q-learning", CONTINUING, "rlberry", "QLAgent", 20),
    ("ucrl3", CONTINUING, "statisticalrl", "UCRL3", 10),
    ("kl-ucrl:constants=published", CONTINUING, "statisticalrl", "KLUCRL", 10),
    ("imed-rl", CONTINUING, "statisticalrl", "IMEDRL", 6),
]


def ours(agent: str, mdp: po.MDP, objective: object, runs: int) -> tuple[np.ndarray, float]:
    po.compare(mdp, agent, objective, steps=100, runs=1)  # compiles
    started = time.process_time()
    result = po.compare(mdp, agent, objective, steps=STEPS, runs=runs, jobs=1, progress=False)
    return result.regret[agent], runs * STEPS / (time.process_time() - started)


def theirs(
    program: str, library: str, name: str, runs: int, mdp: po.MDP, objective: object
) -> dict[str, Any]:
    q = po.solve(mdp, objective).q.reshape(-1, *mdp.allowed.shape)
    model = {"transitions": mdp.transitions, "rewards": mdp.mean_rewards}
    with tempfile.TemporaryDirectory() as folder:
        file, script = Path(folder, "model.npz"), Path(__file__).with_name("baselines_peers.py")
        gaps = q.max(axis=2, keepdims=True) - q
        np.savez(file, gaps=gaps, is_bernoulli=mdp.is_bernoulli, **model)
        printed = python(script, library, name, file, STEPS, runs, program=program, **ONE_THREAD)
    return json.loads(printed.splitlines()[-1])


def with_error(regret: np.ndarray) -> str:
    return f"{regret.mean():,.0f} ± {regret.std(ddof=1) / np.sqrt(len(regret)):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rlberry", help="a Python that has rlberry 0.6.0; see `make peers`")
    parser.add_argument("statisticalrl", help="a Python that has statisticalrl-learners")
    parser.add_argument("--only", default="", help="the start of an agent's name")
    arguments = parser.parse_args()
    print("| Agent | Peer | Model | Regret | The peer's | Million steps/s | Times as fast |")
    print("|---|---|---|--:|--:|--:|--:|")
    for agent, objective, library, name, runs in CASES:
        for model, mdp in MODELS.items() if agent.startswith(arguments.only) else ():
            if model == LARGE and (objective is CONTINUING or "mended" in name):
                continue
            fewer, program = 5 if model == LARGE else 1, getattr(arguments, library)
            regret, speed = ours(agent, mdp, objective, OUR_RUNS // fewer)
            peer = theirs(program, library, name, runs // fewer, mdp, objective)
            regrets = with_error(regret), with_error(np.array(peer["regret"]))
            ratio = f"{speed * peer['seconds'] / STEPS:,.0f}"
            if "own_seconds" in peer:
                ratio = f"{speed * peer['own_seconds'] / STEPS:,.0f} ({ratio})"
            speeds = f"{speed / 1e6:.2f}", ratio
            row = f"`{agent}`", f"{library} {name}", model, *regrets, *speeds
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
