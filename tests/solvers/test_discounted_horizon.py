"""Everything that takes a horizon heeds its discount."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sample_models import random_arrays

import posterity as po
from posterity.cli.app import run
from posterity.mdp.objectives import objective_from_json, objective_to_json

PATIENT, HASTY = po.Horizon(3), po.Horizon(3, discount=0.3)


def now_or_later():
    """Take 0.4 now, or 1 two steps later. With a discount of .3, the 1 is worth only .09."""
    successors = [[3, 1], [2, 2], [3, 3], [3, 3]]
    rewards = [[0.4, 0], [0, 0], [1, 1], [0, 0]]
    return po.MDP(np.eye(4)[successors], rewards, actions=["now", "later"])


def test_it_prints_and_is_stored_with_its_discount_only_if_it_has_one():
    assert (str(PATIENT), repr(PATIENT)) == ("horizon 3", "Horizon(steps=3)")
    assert objective_to_json(PATIENT) == {"kind": "horizon", "steps": 3}
    assert str(HASTY) == "horizon 3, discount 0.3"
    assert objective_from_json(objective_to_json(HASTY)) == HASTY != PATIENT
    with pytest.raises(po.InputError, match="from 0 to 1"):
        po.Horizon(3, discount=1.5)


@pytest.mark.parametrize("discount", [0, 0.6])
def test_solve_and_evaluate_agree_with_every_policy_worked_out(discount):
    transitions, rewards = random_arrays(3, 2, 2)
    mdp, objective = po.MDP(transitions, rewards), po.Horizon(3, discount=discount)
    worths = []
    for choices in itertools.product(range(2), repeat=6):
        policy, reached, worth = np.reshape(choices, (3, 2)), np.eye(2), np.zeros(2)
        for step, actions in enumerate(policy):
            worth += discount**step * reached @ rewards[[0, 1], actions]
            reached = reached @ transitions[[0, 1], actions]
        assert_allclose(po.evaluate(mdp, np.eye(2)[policy], objective).values, worth)
        worths.append(worth)
    solution = po.solve(mdp, objective)
    assert_allclose(solution.values, np.max(worths, axis=0))
    assert_allclose(solution.q.max(axis=2)[0], solution.values)


@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_no_player_of_a_game_gains_by_another_policy(kind):
    game = po.random_game(2, 2, kind=kind, seed=4)
    equilibrium = po.solve(game, HASTY)

    def worth(first, second):
        values = np.zeros((2, 2))
        for step in (2, 1, 0):
            q = game.rewards + 0.3 * np.einsum("sabt,kt->ksab", game.transitions, values)
            values = np.einsum("ksab,sa,sb->ks", q, first[step], second[step])
        return values

    first, second = equilibrium.policies
    assert_allclose(equilibrium.values, worth(first, second))
    for choices in itertools.product(range(2), repeat=6):
        other = np.eye(2)[np.reshape(choices, (3, 2))]
        assert (worth(other, second)[0] <= equilibrium.values[0] + 1e-9).all()
        assert (worth(first, other)[1] <= equilibrium.values[1] + 1e-9).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "psrl", "pooled-ucb", "ucrl2"])
@pytest.mark.parametrize(("objective", "best"), [(PATIENT, "later"), (HASTY, "now")])
def test_agents_learn_what_is_best_under_the_discount(name, objective, best):
    mdp = now_or_later()
    agent = po.agent(
        name, states=4, actions=mdp.actions, objective=objective, reward_range=(0, 1), rng=0
    )
    chosen = []
    for _ in range(6000):
        state = 0
        for step in range(3):
            action = agent.act(state)
            chosen += [action] * (step == 0)
            at = state, mdp.actions.locate(action)
            after = int(mdp.transitions[at].argmax())
            agent.observe(state, action, mdp.mean_rewards[at], after, truncated=step == 2)
            state = after
    assert chosen[-1000:].count(best) > 600


def test_regret_is_the_discounted_value_lost():
    class AlwaysFirst:
        def act(self, state):
            return 0

        def observe(self, *step, **ends):
            pass

    mdp = po.MDP([[[1.0], [1.0]]], [[0, 1]])
    results = po.compare(mdp, {"first": lambda: AlwaysFirst()}, HASTY, steps=30, runs=1)
    assert results.summary()["regret"].item() == pytest.approx(10 * (1 + 0.3 + 0.09))


def logged(episodes):
    mdp, rng, rows = now_or_later(), np.random.default_rng(0), []
    for subject in range(episodes):
        state = 0
        for step in range(3):
            action = int(rng.integers(2))
            after = int(mdp.transitions[state, action].argmax())
            reward = mdp.mean_rewards[state, action] + rng.normal(0, 0.01)
            rows.append((subject, step, state, mdp.actions[action], reward, after))
            state = after
    return pd.DataFrame(
        rows, columns=["subject", "time", "state", "action", "reward", "next_state"]
    )


@pytest.mark.slow
def test_fit_values_policies_under_the_discount():
    fit = po.fit(logged(2000), HASTY)
    assert fit.learned.estimate == pytest.approx(0.4, abs=0.01)
    assert fit.current.estimate == pytest.approx((0.4 + 0.09) / 2, abs=0.01)
    assert fit.gain.low < 0.4 - 0.245 < fit.gain.high


@pytest.mark.slow
def test_infer_values_draws_under_the_discount():
    log = logged(2000)
    posterior = po.Posterior(4, ["now", "later"], rewards=po.NormalGamma(), reward_range=(0, 1))
    posterior.update(log.state, log.action, log.reward, log.next_state)
    found = po.infer(posterior, HASTY, policy=dict.fromkeys(range(4), "later"), start=0)
    assert found.optimal_value.mean == pytest.approx(0.4, abs=0.01)
    assert found.value.mean == pytest.approx(0.09, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("planner", ["default", "fqi"])
def test_continuous_planners_heed_the_discount(planner):
    """Investing costs 1, and pays 2 at the next step."""
    model = po.ContinuousMDP(
        po.Variables(["stock"]),
        2,
        lambda states, actions, rng: actions[:, None] + rng.normal(0, 0.01, states.shape),
        lambda states, actions, next_states: 2 * states[:, 0] - actions,
        lambda count, rng: rng.normal(0, 0.01, (count, 1)),
    )
    assert po.plan(model, PATIENT, planner=planner)([0.0]) == 1
    assert po.plan(model, HASTY, planner=planner)([0.0]) == 0


def test_the_command_line_and_a_model_file_take_both(tmp_path, capsys):
    po.write_model(po.MDP([[[1.0]]], [[1.0]], objective=HASTY), tmp_path / "model.npz")
    for flags, value in ([], 1.39), (["--horizon", "2", "--discount", "0.5"], 1.5):
        assert run(["solve", str(tmp_path / "model.npz"), "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(value)


def test_a_saved_agent_keeps_the_discount(tmp_path):
    agent = po.agent("psrl", states=2, actions=2, objective=HASTY, reward_range=(0, 1))
    agent.save(tmp_path / "agent.npz")
    assert po.load_agent(tmp_path / "agent.npz").task.objective == HASTY
