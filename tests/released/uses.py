"""What is asked of each stored file, through the public interface alone.

`write_files` asked it of the released code, and the tests ask it again. So a change here changes
what `expected.json` means.
"""

import json
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import sparse, stats

import posterity as po

STATES, ACTIONS = ["low", "mid", "high"], ["wait", "push"]
REWARDS = np.array([[0.2, 0.0], [0.4, 0.3], [0.9, 0.6]])


def ladder(up, down=0.3):
    same, higher, lower = np.eye(3), np.eye(3)[[1, 2, 2]], np.eye(3)[[0, 0, 1]]
    return np.stack([down * lower + (1 - down) * same, up * higher + (1 - up) * same], axis=1)


def code_for(name):
    """The options of an agent that hold code, which no file stores."""
    parameters = {"up": stats.uniform(0.05, 0.9)}
    return {
        "parametric-grid": {"prior": po.Parametric(ladder, parameters)},
        "parametric-particles": {"prior": po.Parametric(ladder, parameters, method="particles")},
        "exploration-function": {"exploration": lambda t: 0.5 / t**0.1},
        "continuous-known-rewards": {"rewards": lambda _, __, after: -np.abs(after[:, 0] - 5)},
    }.get(name, {})


def plain(value):
    """As JSON holds it."""
    if isinstance(value, pd.DataFrame):
        return plain(
            value.drop(columns=["decided_at", "recorded_at"], errors="ignore").to_dict("list")
        )
    if sparse.issparse(value):
        return plain(value.toarray())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return None if value is pd.NA else json.loads(json.dumps(value))


def model(path):
    mdp = po.read_model(path)
    arrays = ("transitions", "rewards", "start", "terminal", "allowed", "reward_noise")
    solution = po.solve(mdp, mdp.objective or po.Discounted(0.9))
    return {name: getattr(mdp, name) for name in arrays} | {
        "states": list(mdp.states),
        "actions": list(mdp.actions),
        "is_sparse": sparse.issparse(mdp.transitions),
        "objective": str(mdp.objective),
        "time_limit": mdp.time_limit,
        "values": solution.values,
    }


def game(path):
    equilibrium = po.solve(po.read_game(path), po.Discounted(0.9))
    return {"policies": equilibrium.labelled(), "values": equilibrium.values}


def step_finite(agent, name, steps, seed):
    """The actions that it plays on the ladder, whose top ends an episode for some agents."""
    states, actions = (STATES, ACTIONS) if "labelled" in name else (range(3), range(2))
    rng, state, played = np.random.default_rng(seed), 0, []
    for _ in range(steps):
        action = actions.index(agent.act(states[state]))
        after = int(rng.choice(3, p=ladder(0.6)[state, action]))
        reward = float(rng.random() < REWARDS[state, action])
        ends = "terminal" in name and after == 2
        agent.observe(states[state], actions[action], reward, states[after], ends)
        state = 0 if ends else after
        played.append(action)
    return "".join(map(str, played))


def step_continuous(agent, name, steps, seed):
    """The actions that it plays for six tanks."""
    rng, played = np.random.default_rng(seed), []
    states = rng.uniform(2, 8, (6, 1))
    if "lags" in name:
        states = np.column_stack([states, states, np.zeros(6)])
    for _ in range(steps):
        actions = agent.act(states)
        fills = actions == "fill"
        level = np.clip(rng.normal(0.8 * states[:, 0] + 2 * fills, 0.3), 0, 10)
        after = np.column_stack([level, states[:, 0], fills])[:, : states.shape[1]]
        agent.observe(states, actions, -np.abs(level - 5), after)
        states = after
        played.append("".join(str(int(fill)) for fill in fills))
    return played


def agent_holds(agent, name):
    if name.startswith("continuous"):
        held = {"seen": list(agent.posterior.seen)}
        return held | ({} if "gp" in name else {"parameters": agent.posterior.parameters()})
    if any(word in name for word in ("ucb", "ucrl2", "default")):  # these keep no posterior
        return {"chances": agent.probabilities(0, draws=20)}
    mean = agent.posterior.mean()
    return {
        "visits": agent.posterior.visits,
        "states": list(mean.states),
        "transitions": mean.transitions,
        "rewards": mean.rewards,
    }


def agent_goes_on(agent, name):
    if name.startswith("continuous"):
        return step_continuous(agent, name, steps=3, seed=2)
    return step_finite(agent, name, steps=60, seed=2)


def results(found):
    return {"document": found.to_dict(), "runs": found.to_frame(), "curves": found.curves()}


def compare(out=None):
    agents = ["psrl", "ucrl2:radius=osband"]
    return po.compare("riverswim:states=3", agents, steps=80, runs=3, checkpoints=4, out=out)


def experiment(out=None):
    return po.run_experiment("runs/grid.toml", out=out)


def study_holds(study):
    return {
        "design": study.design,
        "export": study.export(),
        "history": study.history(),
        "audit": study.audit().to_dict(),
    }


def study_state(name, number):
    if name.startswith("continuous"):
        return {"level": 2.0 + number * 7 % 11 / 2}
    return STATES[number % 2]


def study_outcome(name, decision, number):
    pushed = decision.action == "push"
    if name.startswith("continuous"):
        level = 0.8 * study_state(name, number)["level"] + 2 * pushed + math.sin(number) / 3
        return {"reward": -abs(level - 5), "next_state": {"level": level}}
    after = min(number % 2 + (pushed and number % 3 > 0), 2)
    ends = "terminal" in name and after == 2
    return {"reward": float(after > 0), "next_state": STATES[after], "terminated": ends}


def study_decision(study, name, number):
    return study.decide(f"k{number}", f"p{number % 4}", study_state(name, number))


def study_goes_on(study, name):
    """Decisions 10 and 11 are pending, and the outcome of decision 0 has been corrected."""
    decisions = [study_decision(study, name, number) for number in (10, 11, 12)]
    for number, decision in enumerate(decisions, 10):
        study.record(decision.key, **study_outcome(name, decision, number))
    version = study.update()
    decisions += [study_decision(study, name, number) for number in (13, 14)]
    return {
        "decisions": [[d.action, d.probabilities, d.version, d.step] for d in decisions],
        "version": version,
        "status": study.status(),
        "export": study.export(),
        "audit": study.audit().to_dict(),
    }
