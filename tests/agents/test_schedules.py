"""Each schedule, against its definition written out plainly."""

from collections import Counter

import numpy as np
import pytest

import posterity as po
from posterity.agents.exploration import Exploration

STEPS = 600
TASK = {"states": 4, "actions": 2, "reward_range": (0, 1)}


def watched(name, objective, cut_every=STEPS + 1):
    """The steps t = 1, 2, … at which the agent draws a model, and the pair met at each."""
    agent = po.agent(name, objective=objective, rng=0, **TASK)
    states = np.random.default_rng(1).choice(4, STEPS + 1, p=[0.6, 0.25, 0.1, 0.05]).tolist()
    draws, pairs = [], {}
    for t in range(1, STEPS + 1):
        before = agent.rng.bit_generator.state
        pairs[t] = states[t - 1], agent.act(states[t - 1])
        if agent.rng.bit_generator.state != before:
            draws.append(t)
        agent.observe(*pairs[t], 0.5, states[t], truncated=t % cut_every == 0)
    return draws, pairs


def visits_before(step, pairs):
    return Counter(pairs[t] for t in range(1, step))


def has_doubled(t, last, pairs):
    then = visits_before(last, pairs)
    return any(n - then[pair] >= max(1, then[pair]) for pair, n in visits_before(t, pairs).items())


def steps_where(is_due):
    draws = [1]
    for t in range(2, STEPS + 1):
        if is_due(t, draws):
            draws.append(t)
    return draws


def test_psrl_draws_at_the_start_of_each_episode():
    assert watched("psrl", po.Horizon(7))[0] == list(range(1, STEPS + 1, 7))
    cut_short = [t for t in range(1, STEPS + 1) if t % 10 in (1, 8)]
    assert watched("psrl", po.Horizon(7), cut_every=10)[0] == cut_short


def test_a_number_is_the_steps_between_plans():
    assert watched("psrl:schedule=45", po.Discounted(0.9), 10)[0] == list(range(1, STEPS + 1, 45))


def test_without_episodes_psrl_draws_when_visits_double():
    draws, pairs = watched("psrl", po.AverageReward())
    assert draws == steps_where(lambda t, past: has_doubled(t, past[-1], pairs))


def test_without_a_horizon_psrl_also_draws_when_an_episode_ends():
    draws, pairs = watched("psrl", po.Discounted(0.9), cut_every=50)
    assert draws == steps_where(lambda t, past: t % 50 == 1 or has_doubled(t, past[-1], pairs))
    draws, pairs = watched("psrl:schedule=doubling", po.Discounted(0.9), cut_every=50)
    assert draws == steps_where(lambda t, past: has_doubled(t, past[-1], pairs))


def test_tsmdp_draws_on_each_visit_to_the_start():
    draws, pairs = watched("tsmdp", po.AverageReward())
    assert draws == [t for t in pairs if pairs[t][0] == pairs[1][0]]


def test_tsde_draws_when_the_last_length_is_passed_or_visits_more_than_double():
    draws, pairs = watched("tsde", po.AverageReward())

    def is_due(t, past):
        last_length = past[-1] - past[-2] if len(past) > 1 else 1
        then, now = visits_before(past[-1], pairs), visits_before(t, pairs)
        return t > past[-1] + last_length or any(now[pair] > 2 * then[pair] for pair in now)

    assert draws == steps_where(is_due)


def test_ds_psrl_draws_at_powers_of_two():
    assert watched("ds-psrl", po.AverageReward())[0] == [2**k for k in range(10)]


def test_epsilon_ts_draws_at_every_step_that_does_not_explore():
    explores = lambda t: t % 3 == 0  # noqa: E731
    rule = {"exploration": lambda t: float(explores(t)), "objective": po.Discounted(0.9)}
    agent = po.agent("epsilon-ts", rng=0, **TASK, **rule)
    for t in range(1, 50):
        before = agent.learner.learner.posterior.model.rewards.copy()
        agent.observe(0, agent.act(0), 0.5, 0)
        assert (before == agent.learner.learner.posterior.model.rewards).all() == explores(t)


def test_exploration_is_uniform_over_the_allowed_actions():
    task = {"states": 1, "actions": 4, "allowed": [[1, 0, 1, 1]], "objective": po.Horizon(1)}
    agent = po.agent("psrl", exploration=0.3, rewards=[[0, 9, 1, 0]], rng=0, **task)
    shares = np.bincount([agent.act(0) for _ in range(20_000)]) / 20_000
    assert shares == pytest.approx([0.1, 0, 0.8, 0.1], abs=0.01)


@pytest.mark.parametrize(
    ("rule", "rates"),
    [
        (0.2, [0.2] * 4),
        ("1/t", [1, 1 / 2, 1 / 3, 1 / 4]),
        ("t^-0.5", [1, 2**-0.5, 3**-0.5, 0.5]),
        ("3 * t**(-1)", [1, 1, 1, 0.75]),
        (lambda t: t / 10, [0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_ways_to_write_a_rate(rule, rates):
    assert Exploration.of(rule).rates(1, 4) == pytest.approx(rates)
