"""The bridge to the agent for continuous states, and what such a study fixes at its creation."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from posterity._core.errors import InputError, whole_number
from posterity._core.options import call_with_options
from posterity.agents.cohort import planned_draws
from posterity.mdp.columns import ColumnSpace
from posterity.mdp.task import Task, checked_range
from posterity.mdp.trajectories import Trajectories
from posterity.posteriors.linear import Linear, NamedFeatures
from posterity.solvers.fitted_values import plan_index
from posterity.study.continuous.states import ContinuousStates, state_rows
from posterity.study.design import Design
from posterity.study.learning import Learned, stored_recipe
from posterity.study.outcomes import News, endings_are_real, without_time_limit
from posterity.study.store import Arrays

MAX_PLANS = 200_000  # steps × draws × actions, of about a kilobyte each
_OWN_COLUMNS = {"key", "subject", "time", "probability", "reward", "terminated", "dropout"}
_OWN_COLUMNS |= {"action", "step", "version", "decided_at", "recorded_at", "replaced"}


def linear_options(space: ColumnSpace, options: dict[str, Any]) -> dict[str, Any]:
    """The agent's, with the features listed in full."""
    prior = options.get("prior", "linear")
    prior = Linear() if isinstance(prior, str) and prior.lower() == "linear" else prior
    if not isinstance(prior, Linear) or options.get("planner") is not None:
        raise InputError("With continuous states, a study uses Linear() and the default planner.")
    features = NamedFeatures(space, prior.features).names
    return options | {"prior": dataclasses.replace(prior, features=prior.features or features)}


def check_size_and_names(design: Design) -> None:
    states = _states(design)
    plans = max(design.horizon, 1) * design.document["draws"] * len(states.actions)
    whole_number("The study's steps × draws × actions", plans, most=MAX_PLANS)
    taken = set(_OWN_COLUMNS)
    for name in (*states.variables.columns, *states.reading()["next_state"]):
        if name.lower() in taken:
            raise InputError(f"The export would have two columns called {name}. Rename a variable.")
        taken.add(name.lower())


def linear_pilot(design: Design, source: Any, columns: Any) -> tuple[Arrays, dict[str, Any]]:
    """Its transitions, and the account of its rows."""
    from posterity.io.logs.reader import read_log
    from posterity.io.logs.reading import Reading

    states = _states(design)
    options = {"state": states.variables.names, **(columns or {}), "actions": states.actions}
    reading = call_with_options("The pilot", Reading, options)
    if len(reading.state) != len(states.variables.names):
        raise InputError(f"Name a column of the pilot for each of {states.variables.names}.")
    log = read_log(source, reading, variables=states.variables)
    arrays = log.trajectories.to_arrays("pilot.")
    return arrays, log.account.to_dict()


def learn_linear(design: Design, news: News, rng: np.random.Generator) -> Learned:
    """The agent plans where subjects have been, so it is given every transition each time."""
    states = _states(design)
    bounds = checked_range(design.document["reward_range"])
    task = Task(states.space, design.objective, bounds)
    learner = stored_recipe(design).learned_from(task, None)
    posterior, rule = learner.posterior, learner.rule
    if "pilot" in design.document:
        posterior.add(Trajectories.from_arrays(states.space, design.arrays, "pilot."))
    rows = dataclasses.replace(news, since=0).transitions()
    if not endings_are_real(rows, design.horizon):
        rows = list(without_time_limit(rows, design, recurs=lambda _: True))
    if rows:
        posterior.add(_transitions(states, rows))
    if not (posterior.transitions and posterior.is_ready):
        return Learned({}, {}, posterior.transitions)

    planned = planned_draws(posterior, rule.objective, rule.planner, posterior.seen.states, rng)
    central: Any = next(planned)[1]
    steps, count = range(max(design.horizon, 1)), len(central.coefficients)
    by_step = [plan_index(design.horizon, step, count) for step in steps]
    drawn: Any = itertools.islice(planned, design.document["draws"])
    coefficients = np.stack([policy.coefficients[by_step] for _, policy in drawn], axis=1)
    plans = {"coefficients": coefficients, **central.approximator.basis._asdict()}
    return Learned(plans, {}, posterior.transitions)


def _transitions(states: ContinuousStates, rows: list[Any]) -> Trajectories:
    stored, actions, rewards, after, terminated, _ = zip(*rows, strict=True)
    now, chosen = state_rows(stored, -1), np.array(actions)
    values = states.columns(after, "next_").values()
    following = np.column_stack(list(values))
    # As in a log, an ending that names no state leaves the variables as they were.
    following = np.where(np.isnan(following), now[:, : len(values)], following)
    next_states = states.space.advance(now, chosen, following)
    return Trajectories(
        states.space, now, chosen, np.array(rewards), next_states, np.array(terminated, bool)
    )


def _states(design: Design) -> ContinuousStates:
    assert isinstance(design.states, ContinuousStates)
    return design.states
