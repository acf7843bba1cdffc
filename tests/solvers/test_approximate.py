"""Planners, against dynamic programming and problems whose answer is plain."""

import numpy as np
import pytest
from continuous_oracles import GlucoseOptimum, glucose_reward, total_reward
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression

import posterity as po
from posterity.mdp.continuous import returns
from posterity.solvers import linear_rules


def investing(objective):
    """Investing costs 1 now, and pays .4 at each later step."""
    return po.ContinuousMDP(
        po.Variables("capital"),
        ["spend", "invest"],
        dynamics=lambda states, actions, rng: states[:, 0] + (actions == "invest"),
        rewards=lambda states, actions, _: 0.4 * states[:, 0] - (actions == "invest"),
        start=lambda count, rng: rng.uniform(0, 5, count),
        objective=objective,
    )


def test_glucose_is_the_papers_process():
    model, rng = po.glucose(), np.random.default_rng(0)
    state = np.array([100, 10, 20, 90, -10, 30, 1.0])
    step = model.step(np.tile(state, (50_000, 1)), np.ones(50_000, int), rng)
    level = step.next_states[:, 0]
    assert level.mean() == pytest.approx(10 + 90 + 1 - 0.2 - 1 - 0.3 - 10 - 4, abs=0.08)
    assert level.std() == pytest.approx(5, abs=0.05)
    assert step.next_states[0, 3:].tolist() == [100, 10, 20, 1]
    assert step.rewards == pytest.approx(glucose_reward(level))


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "optimum", "limit"), [(30, -17.77, 0.6), (50, -22.27, 1.0)])
def test_default_planner_is_near_the_glucose_optimum(horizon, optimum, limit):
    model = po.glucose(horizon=horizon)
    best = total_reward(model, GlucoseOptimum(horizon), 3000, seed=1)
    assert best == pytest.approx(optimum, abs=0.6)
    found = np.mean([total_reward(model, po.plan(model, rng=k), 3000, seed=1) for k in range(3)])
    assert best - limit < found < best + 0.15


@pytest.mark.parametrize("planner", [None, po.FittedQ(LinearRegression(), iterations=30)])
def test_plans_heed_the_steps_left_and_the_discount(planner):
    policy = po.plan(investing(po.Horizon(6)), planner=planner)
    assert [policy([3.0], stage) for stage in range(6)] == ["invest"] * 3 + ["spend"] * 3
    for discount, action in ((0.6, "spend"), (0.85, "invest")):  # they tie at 5/7
        assert po.plan(investing(po.Discounted(discount)), planner=planner)([3.0]) == action


@pytest.mark.parametrize("planner", [None, "fqi"])
@pytest.mark.parametrize("wage", [1, -1])
def test_nothing_is_earned_after_an_ending(planner, wage):
    ledge = po.ContinuousMDP(
        po.Variables("x", low=0),
        [-1, 1],
        dynamics=lambda states, actions, rng: states[:, 0] + actions,
        rewards=lambda states, *_: np.full(len(states), wage),
        start=lambda count, rng: rng.uniform(0, 3, count),
        terminal=lambda states: states[:, 0] > 3,
    )
    assert po.plan(ledge, po.Discounted(0.8), planner=planner)([2.5]) == -wage


def test_fitted_q_on_a_log_is_seeded_and_right():
    rng, regressor = np.random.default_rng(0), ExtraTreesRegressor(10, min_samples_leaf=3)
    x, push = rng.uniform(-3, 3, (600, 1)), rng.choice([-1, 1], 600)
    after = x + push[:, None] / 2
    told = {"states": po.Variables(1), "actions": [-1, 1], "objective": po.Discounted(0.9)}
    first, second = (
        po.FittedQ(regressor).fit(x, push, -np.abs(x[:, 0]), after, **told) for _ in range(2)
    )
    assert first([[-2], [-1], [1], [2]]).tolist() == [1, 1, -1, -1]
    assert (first(x / 10) == second(x / 10)).all()
    assert not hasattr(regressor, "estimators_")


def test_a_model_that_explodes_or_stands_still_is_planned():
    for growth in (1e3, 1):
        model = po.ContinuousMDP(
            po.Variables(2),
            2,
            dynamics=lambda states, actions, rng, growth=growth: growth * states,
            rewards=lambda states, actions, _: actions * (1 + states[:, 0] ** 2),
            start=[1, 0],
        )
        assert np.isfinite(po.plan(model, po.Horizon(40)).coefficients).all()
    assert po.plan(model, po.Horizon(40))([1, 0]) == 1


@pytest.mark.slow
def test_a_long_plan_is_near_the_glucose_optimum_too():
    model = po.glucose(horizon=120)
    best = total_reward(model, GlucoseOptimum(120), 1000, seed=1)
    assert total_reward(model, po.plan(model), 1000, seed=1) > best - 2


def test_a_linear_rule_is_found_that_holds_an_unstable_system():
    model = po.ContinuousMDP(
        po.Variables(["place", "speed"]),
        [-1, 1],
        dynamics=lambda s, push, rng: s @ [[1, 0.1], [0.1, 1]] + np.outer(push, [0, 0.1]),
        rewards=lambda states, *_: np.ones(len(states)),
        start=lambda count, rng: rng.uniform(-0.2, 0.2, (count, 2)),
        terminal=lambda states: np.abs(states[:, 0]) > 1,
    )

    def plane(states):
        return np.vstack([5 * states.T, np.ones(len(states))])

    rule = linear_rules.search(model, plane, 100, 1.0, np.random.default_rng(0))
    assert returns(model, lambda s, _: (rule @ plane(s)).argmax(axis=0), 50, 300, 1, 0).min() == 300


def test_faulty_models_are_refused():
    fine = {"dynamics": lambda s, a, rng: s, "rewards": lambda s, a, n: s[:, 0], "start": [0, 0]}
    for fault, message in (
        ({"dynamics": lambda s, a, rng: s[:, 0]}, "dynamics must return shape"),
        ({"rewards": lambda s, a, n: s[:, 0] + np.nan}, "not finite"),
        ({"rewards": 3}, "rewards is a function"),
        ({"start": [0]}, "start must hold 2"),
    ):
        with pytest.raises(po.InputError, match=message):
            po.ContinuousMDP(po.Variables(2), 2, **fine | fault)
    with pytest.raises(po.InputError, match="use solve"):
        po.plan(po.riverswim())
