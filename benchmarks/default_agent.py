"""The default agent against the baselines: `python benchmarks/default_agent.py GROUP [AGENT ...]`.

With no agent named, the strongest baselines get a few runs, and the best two then get more. The
group is "faults", where a default agent once lost, or "fresh". No choice in any agent was made with
"fresh" in view. Keep it so.
"""

import sys
from typing import Any

import numpy as np

import posterity as po
from posterity.environments.small_models import Branches, model_of_rule

BASELINES = ["psrl", "weak-prior-psrl", "tsde", "imed-rl", "bayes-ucbvi", "opsrl"]
TOO_SLOW = {"doses": ["bayes-ucbvi", "opsrl"], "blackjack": ["bayes-ucbvi", "opsrl"]}
AVERAGE = po.AverageReward()
SCREENING_RUNS, BASELINE_RUNS, RUNS = 2, 20, 100


def coin_river() -> po.MDP:
    """RiverSwim whose far reward is Bernoulli(.3)."""
    river = po.riverswim()
    rewards = np.where(river.rewards == 1, 0.3, river.rewards)
    return po.MDP(river.transitions, rewards, reward_noise="bernoulli", objective=AVERAGE)


def ferry() -> po.MDP:
    """Walk eight noisy stages, or wait for a ferry that seldom comes and skips them all."""

    def rule(place: int, move: str) -> Branches:
        if place == 8:
            return []
        if move == "wait":
            comes = 0.3 * (place == 1)
            return [(comes, 8, -1), (1 - comes, place, -1)]
        return [(1, place + 1 if move == "on" else max(place - 1, 0), -1 - 0.1 * place)]

    moves = ["wait", "back", "on"]
    return model_of_rule(range(9), moves, rule, reward_noise=2.0, objective=po.UntilTerminal())


def ladder() -> po.MDP:
    """Cash in at any of seven rungs, or climb and risk a fall. The top pays most."""

    def rule(rung: int, move: str) -> Branches:
        if move == "cash":
            return [(1, 0, [0.05, 0.1, 0.1, 0.1, 0.1, 0.1, 3][rung])]
        return [(0.85, min(rung + 1, 6), 0), (0.15, 0, -0.2)]

    return model_of_rule(range(7), ["cash", "climb"], rule, objective=po.Discounted(0.98))


def orchard() -> po.MDP:
    """Three forks lead to eight trees. Seven give a sure crop, and the best fails half the time."""
    crops = [0.3, 0.1, 0.35, 0.2, 0.15, None, 0.25, 0.05]

    def rule(place: Any, turn: int) -> Branches:
        if place in ("fed", "hungry"):
            return []
        if place < 8:
            return [(1, 2 * place + turn, 0)]
        crop = crops[place - 8]
        return [(0.5, "fed", 1), (0.5, "hungry", 0)] if crop is None else [(1, "fed", crop)]

    states = [*range(1, 16), "fed", "hungry"]
    return model_of_rule(states, range(2), rule, objective=po.UntilTerminal())


def toll_road() -> po.MDP:
    """A round of nine towns pays once a lap. One toll gate in it sometimes opens on a short cut."""

    def rule(town: int, move: str) -> Branches:
        if move == "drive":
            return [(1, (town + 1) % 9, town == 8)]
        opens = 0.4 * (town == 2)
        return [(opens, 8, -0.05), (1 - opens, town, -0.05)]

    return model_of_rule(range(9), ["drive", "pay"], rule, objective=po.Discounted(0.95))


def doses(rng: np.random.Generator) -> po.MDP:
    """Forty kinds of patient and eight doses, which differ little and much alike in each kind."""
    cures = rng.uniform(0.3, 0.6, (40, 1)) + rng.normal(np.linspace(-0.06, 0.06, 8), 0.03, (40, 8))

    def rule(kind: Any, dose: int) -> Branches:
        if kind in ("cured", "lost"):
            return []
        chance = cures[kind, dose]
        return [(chance, "cured", 1), (0.2, "lost", -1), (0.8 - chance, (3 * kind + 1) % 40, 0)]

    start = np.append(np.full(40, 1 / 40), [0, 0])
    states = [*range(40), "cured", "lost"]
    return model_of_rule(states, range(8), rule, start=start, objective=po.UntilTerminal())


def mixed_noise(rng: np.random.Generator) -> po.MDP:
    """Costs whose noise differs a hundredfold from pair to pair."""
    moves, sds = rng.dirichlet(np.full(12, 0.2), (12, 3)), 10 ** rng.uniform(-1, 1, (12, 3))
    return po.MDP(moves, -10 * rng.random((12, 3)), reward_noise=sds, objective=AVERAGE)


def uneven_arms(rng: np.random.Generator) -> po.MDP:
    return po.environment("bandit", means=rng.random(15), sd=10 ** rng.uniform(-2, 0.3, 15))


def cases(group: str) -> list[tuple[str, dict[str, Any]]]:
    """Each is a name, and the arguments of `compare`."""
    if group == "faults":
        noisy = po.environment("bandit", means=[0.5] * 9 + [0.7], sd=[0.01] * 9 + [2])
        return [
            ("noisy best arm", {"env": noisy, "reward_range": (0, 1), "steps": 100_000}),
            ("ferry", {"env": ferry()}),
            ("coin river", {"env": coin_river()}),
            ("river", {"env": "river:theta=0.5", "objective": AVERAGE, "steps": 100_000}),
            ("easier river", {"env": "river:theta=0.6", "objective": AVERAGE, "steps": 100_000}),
            ("stochastic deepsea", {"env": "deepsea:size=10,stochastic=true", "steps": 50_000}),
            ("blackjack", {"env": "blackjack", "steps": 20_000}),
        ]
    return [
        ("orchard", {"env": orchard()}),
        ("toll road", {"env": toll_road()}),
        ("ladder", {"env": ladder()}),
        ("doses", {"env": doses}),
        ("mixed noise", {"env": mixed_noise}),
        ("uneven arms", {"env": uneven_arms, "reward_range": (0, 1)}),
        ("close arms", {"env": po.environment("bandit", means=[0.88, 0.9, 0.92, 0.95])}),
        ("garnet", {"env": "garnet:states=20,actions=6,branching=2", "objective": po.Horizon(10)}),
    ]


def regret(agent: str, runs: int, env: Any, seed: int = 0, **case: Any) -> Any:
    """Of each run, or None if the agent does not fit the task."""
    try:
        case = {"steps": 10_000} | case
        return po.compare(env, agent, runs=runs, seed=seed, jobs=1, progress=False, **case).regret[
            agent
        ]
    except po.InputError:
        return None


def main(group: str, agents: list[str]) -> None:
    for name, case in cases(group):
        runs = dict.fromkeys(agents, RUNS // 10 if name in TOO_SLOW else RUNS)
        if not agents:
            fit = [agent for agent in BASELINES if agent not in TOO_SLOW.get(name, [])]
            tried = {agent: regret(agent, SCREENING_RUNS, seed=1, **case) for agent in fit}
            means = {agent: found.mean() for agent, found in tried.items() if found is not None}
            runs = dict.fromkeys(sorted(means, key=means.get)[:2], BASELINE_RUNS)
        for agent, count in runs.items():
            found = regret(agent, count, **case)
            error = found.std(ddof=1) / np.sqrt(count)
            print(
                f"{name:26}{agent:18}{found.mean():9.1f} ± {error:<6.1f} worst {found.max():.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
