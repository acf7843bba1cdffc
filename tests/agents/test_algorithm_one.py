import copy

import numpy as np
import pytest
from coins import coin_prior, moments
from scipy import stats

import posterity as po
from posterity.agents import loop

OBJECTIVE = po.Discounted(0.9)


def coin_agent(count=2, **options):
    options = {"prior": coin_prior(count), "rng": 0} | options
    return po.agent("epsilon-ts", states=2, actions=count, objective=OBJECTIVE, **options)


def show(agent, action, heads, tails):
    for side in [1] * heads + [0] * tails:
        agent.observe(0, action, 0.0, side)


def play(agent, chances, steps, rng):
    actions = []
    for _ in range(steps):
        actions.append(agent.act(0))
        agent.observe(0, actions[-1], 0.0, int(rng.random() < chances[actions[-1]]))
    return actions


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "prior": po.Dirichlet(counts=np.tile([3, 2], (2, 2, 1)), concentration=0),
            "rewards": [[0, 0], [1, 1]],
        },
    ],
)
def test_probabilities_are_those_of_being_best_mixed_with_exploration(options):
    agent = coin_agent(exploration=0.2, **options)
    show(agent, 0, 6, 4)
    show(agent, 1, 3, 5)
    first, second = stats.beta(8, 7), stats.beta(5, 8)
    exact = 0.8 * first.expect(second.cdf) + 0.1
    assert agent.probabilities(0, draws=10_000)[0] == pytest.approx(exact, abs=0.015)

    chosen = []
    for _ in range(3000):
        agent.learner.learner.progress[1] = 1  # as if a step had passed, but with the same data
        chosen.append(agent.act(0))
    assert 1 - np.mean(chosen) == pytest.approx(exact, abs=0.03)


def test_probabilities_are_exact_while_a_plan_is_in_force_and_asking_changes_nothing():
    asked, unasked = (coin_agent(exploration="1/t", schedule="powers-of-two") for _ in range(2))
    rngs = np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(20):
        asked.probabilities(0, draws=5)
        assert play(asked, [0.4, 0.6], 1, rngs[0]) == play(unasked, [0.4, 0.6], 1, rngs[1])
    assert sorted(asked.probabilities(0).values()) == pytest.approx([1 / 42, 41 / 42])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "rate"),
    [
        (0.3, 0.3),
        ("1/t", 1 / 20_001),
        ("2*t^-0.25", 2 * 20_001**-0.25),
        (lambda t: t % 7 / 10, 0.2),
    ],
)
def test_each_form_of_exploration_sets_the_rate_of_its_step(rule, rate):
    agent = coin_agent(exploration=rule)
    show(agent, 0, 9000, 1000)
    show(agent, 1, 1000, 9000)
    assert agent.probabilities(0, draws=20)[1] == pytest.approx(rate / 2)
    assert agent.learner.rate == pytest.approx(rate)


@pytest.mark.parametrize("rule", [1.5, -0.1, "t^0.5", "often", lambda t: -1, lambda t: np.nan])
def test_a_bad_exploration_rate_is_refused(rule):
    with pytest.raises(po.InputError, match="exploration"):
        coin_agent(exploration=rule)


def test_a_new_prior_is_applied_to_all_the_data():
    agent = coin_agent(1)
    show(agent, 0, 30, 10)
    agent.replace_prior(po.Parametric(coin_prior(1).function, [stats.beta(10, 50)]))
    show(agent, 0, 5, 5)
    assert moments(agent.posterior.running(0.0))[0] == pytest.approx(45 / 110, abs=1e-4)
    agent.replace_prior(po.Dirichlet(1), rewards=np.zeros((2, 1)))
    assert agent.posterior.mean().transitions[0, 0, 1] == pytest.approx(36 / 52)


def test_a_prior_that_the_data_contradict_replaces_nothing():
    agent = coin_agent(1)
    show(agent, 0, 3, 3)
    with pytest.raises(po.InputError, match="rules out"):
        agent.replace_prior(po.Dirichlet(possible=[[[1, 0]], [[1, 0]]]), rewards=np.zeros((2, 1)))
    assert isinstance(agent.posterior.prior, po.Parametric)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_a_parametric_agent_resumes_exactly(count, tmp_path):
    agent, chances, rng = coin_agent(count), np.linspace(0.4, 0.5, count), np.random.default_rng(1)
    play(agent, chances, 40, rng)
    agent.save(tmp_path / "agent")
    with pytest.raises(po.InputError, match="prior holds code"):
        po.load_agent(tmp_path / "agent")
    resumed = po.load_agent(tmp_path / "agent", prior=coin_prior(count))
    assert resumed.probabilities(0, draws=200) == agent.probabilities(0, draws=200)
    assert play(resumed, chances, 200, copy.deepcopy(rng)) == play(agent, chances, 200, rng)


def test_a_parametric_agent_runs_compiled_as_it_does_interpreted(monkeypatch):

    def run(jobs):
        agent = "epsilon-ts:prior=river"
        return po.compare("river", [agent], steps=600, runs=4, jobs=jobs).regret[agent].tolist()

    compiled, calls = run(2), []
    monkeypatch.setattr(
        loop, "compiled_steps", lambda *parts: calls.append(1) or loop.interpreted_steps(*parts)
    )
    assert run(1) == compiled
    assert calls
