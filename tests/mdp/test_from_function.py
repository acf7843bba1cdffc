"""Models written as functions, costs, and what a solution says in labels."""

import json
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import posterity as po
from posterity.cli.app import run

OBJECTIVES = [po.Horizon(4), po.Discounted(0.9), po.AverageReward()]


class Shop(NamedTuple):
    stock: int
    arriving: int


def shop(costs=True, capacity=6, rate=0.4):
    demand = stats.binom(3, rate).pmf(range(4))

    def outcomes(state, order):
        for wanted, probability in enumerate(demand):
            left = max(state.stock - wanted, 0)
            cost = left + 9 * max(wanted - state.stock, 0)
            yield probability, Shop(left + state.arriving, order), cost if costs else -cost

    def orders(state):
        return range(capacity - sum(state), -1, -1)

    return po.MDP.from_function(Shop(0, 0), orders, outcomes, costs=costs)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(0, 10**6), st.sampled_from(OBJECTIVES[:2]))
def test_it_is_the_reachable_part_of_the_same_arrays(seed, objective):
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(7), (7, 3)) * (rng.random((7, 3, 7)) < 0.2)
    transitions[..., 6] += 1 - transitions.sum(axis=2)
    rewards, allowed = rng.normal(size=(7, 3, 7)), rng.random((7, 3)) < 0.6
    allowed[:, 1], allowed[6] = True, False
    arrays = po.solve(po.MDP(transitions, rewards, terminal=[6], allowed=allowed), objective)

    def outcomes(state, action):
        at = int(state[1:])
        return [(transitions[at, action, s], f"s{s}", rewards[at, action, s]) for s in range(7)]

    model = po.MDP.from_function("s0", lambda s: np.flatnonzero(allowed[int(s[1:])]), outcomes)
    solution, places = po.solve(model, objective), [int(state[1:]) for state in model.states]
    reached = np.linalg.matrix_power((transitions * allowed[..., None]).sum(1) + np.eye(7), 7)[0]
    assert sorted(places) == np.flatnonzero(reached).tolist()
    assert solution.values == pytest.approx(arrays.values[places])
    assert solution.action("s0") == np.atleast_2d(arrays.policy)[0, 0]
    assert solution.action("s6") is None


def test_an_ending_is_not_explored_further_and_keeps_a_live_state_live():
    def gamble(wealth, _):
        return [(0.5, wealth + 1, wealth == 3, wealth == 3), (0.5, wealth - 1, 0, wealth == 1)]

    model = po.MDP.from_function({1: 0.5, 2: 0.5}, ["bet"], gamble)
    solution = po.solve(model, po.UntilTerminal())
    assert sorted(model.states) == [0, 1, 2, 3, 4]
    assert solution.value == pytest.approx(1.5 / 4)
    assert solution.stationary()[model.states.find(4)] == pytest.approx(1.5 / 4)
    again = po.MDP.from_function((0,), ["go"], lambda s, _: [(0.5, s, 1), (0.5, s, 1, True)])
    assert po.solve(again, po.UntilTerminal()).to_frame().to_dict("records") == [
        {"state_0": 0, "action": "go", "value": pytest.approx(2)}
    ]


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_costs_are_minus_rewards_in_every_result(objective, tmp_path):
    po.write_model(shop(), tmp_path / "shop.npz")
    costly, paying = (
        po.solve(m, objective) for m in (po.read_model(tmp_path / "shop.npz"), shop(False))
    )
    assert costly.value == pytest.approx(-paying.value)
    assert costly.value > 0
    np.testing.assert_allclose(costly.q, -paying.q, atol=1e-12)
    np.testing.assert_array_equal(costly.policy, paying.policy)
    assert po.evaluate(shop(), costly.policy, objective).value == pytest.approx(costly.value)
    table = costly.to_frame()
    assert {"stock", "arriving", "action"} < set(table)
    assert {"cost", "average_cost"} & set(table)
    assert [costly.action(row[:2]) for row in table[["stock", "arriving"]].values[:9]] == list(
        table.action[:9]
    )
    assert (costly.simulate().cost == -paying.simulate().reward).all()


def test_arrays_take_costs_with_infinity_for_an_action_that_is_not_allowed():
    options = {"costs": True, "reward_noise": "bernoulli"}
    model = po.MDP(np.ones((1, 3, 1)), [[0.6, np.inf, 0.2]], **options)
    solution = po.solve(model, po.Horizon(10))
    assert (solution.action(0), solution.value) == (2, pytest.approx(2))
    costs = solution.simulate(paths=300).cost
    assert set(costs) == {0, 1}
    assert costs.mean() == pytest.approx(0.2, abs=0.03)


def test_a_comparison_and_an_inference_speak_of_costs(tmp_path):
    options = {"agents": "psrl", "objective": po.Horizon(4), "steps": 200, "runs": 2}
    po.compare(shop(), out=tmp_path / "runs", **options)
    costly, paying = po.load_results(tmp_path / "runs"), po.compare(shop(False), **options)
    np.testing.assert_array_equal(costly.regret["psrl"], paying.regret["psrl"])
    assert costly.summary().cost.item() == -paying.summary().reward.item() > 0

    def coin(heads):
        return po.MDP([[[1 - heads, heads]]] * 2, [[0], [1]], costs=True)

    posterior = po.Posterior(2, 1, prior=po.Parametric(coin, stats.beta(30, 10)))
    found = po.infer(posterior, po.Horizon(2), policy=[0, 0])
    assert found.summary().loc["optimal_cost", "mean"] == pytest.approx(0.75, abs=0.01)
    assert found.value_of([0, 0]).mean == pytest.approx(found.value.mean)


@pytest.mark.parametrize(("size", "up"), [(30, 0.4), (1500, 0.1), (3000, 0.499), (3000, 0.2)])
def test_a_queue_has_its_geometric_distribution(size, up):
    def outcomes(length, _):
        return [(up, min(length + 1, size - 1), length), (1 - up, max(length - 1, 0), length)]

    model = po.MDP.from_function(size - 1, ["serve"], outcomes)
    shares = po.solve(model, po.Discounted(0.5)).stationary()
    exact = (up / (1 - up)) ** np.array(model.states)
    assert shares == pytest.approx(exact / exact.sum(), abs=1e-10)


def test_the_long_run_of_a_periodic_chain_with_two_classes():
    moves = {"in": {"in": 0.2, "a": 0.2, "c": 0.6}, "a": {"b": 1}, "b": {"a": 1}, "c": {"c": 1}}
    model = po.MDP.from_function("in", [0], lambda s, _: [(p, to, 0) for to, p in moves[s].items()])
    shares = dict(zip(model.states, po.solve(model, po.Discounted(0.5)).stationary(), strict=True))
    assert shares == pytest.approx({"in": 0, "a": 0.125, "b": 0.125, "c": 0.75})


def test_paths_and_the_long_run_have_the_optimal_cost():
    solution = po.solve(shop(), po.AverageReward())
    costs = -solution.mdp.mean_rewards[np.arange(len(solution.policy)), solution.policy]
    assert solution.stationary() @ costs == pytest.approx(solution.gain)
    paths = solution.simulate(400, paths=50)
    assert paths.cost[paths.time > 20].mean() == pytest.approx(solution.gain, rel=0.05)
    assert list(zip(paths.stock, paths.arriving, strict=True)) == list(paths.state)


def test_the_plot_shows_each_states_action():
    solution = po.solve(shop(), po.Discounted(0.9))
    cells = solution.plot().axes[0].images[0].get_array()
    used = sorted(set(solution.to_frame().action))
    assert all(used[int(cells[a, s])] == solution.action((s, a)) for s, a in solution.mdp.states)
    line = solution.plot(at={"arriving": 2}).axes[1].lines[0]
    assert line.get_ydata()[3] == solution.to_dict()["values"][3, 2]
    with pytest.raises(po.InputError, match="No state has arriving = 99"):
        solution.plot(at={"arriving": 99})


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        (lambda s, a: [(1, s + 1, 0)], "over 50 states, the last being 50"),
        (lambda s, a: [(0.5, s, 0)], "state 0, action 'a' sum to 0.5"),
        (lambda s, a: [(0, s, 0)], "state 0, action 'a' are 0"),
        (lambda s, a: [(1, [s], 0)], "hashable"),
        (lambda s, a: [(1, s)], r"outcomes\(0, 'a'\) must give"),
        (lambda s, a: [(1, s, "free")], "must give"),
        (lambda s, a: None, "must give"),
        (lambda s, a: [(1, s, np.nan)], "finite"),
        (lambda s, a: [], "no action with an outcome"),
    ],
)
def test_a_faulty_function_is_refused(outcomes, message):
    with pytest.raises(po.InputError, match=message):
        po.MDP.from_function(0, ["a"], outcomes, max_states=50)


def test_commands_take_a_model_by_its_module(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "toll_road.py").write_text(
        "import posterity as po\n"
        "def make(toll=1):\n"
        "    return po.MDP.from_function((0, 0), ['go'], lambda s, a: [(1, s, toll)], costs=True)\n"
        "fixed = make()"
    )
    for name, value in (("toll_road.fixed", 3), ("toll_road.make:toll=2", 6)):
        assert run(["solve", name, "--horizon", "3", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["value"] == value
    options = ["--horizon", "3", "--agents", "psrl", "--steps", "6", "--runs", "1", "--json"]
    assert run(["compare", "toll_road.make:toll=2", *options]) == 0
    assert json.loads(capsys.readouterr().out)["agents"]["psrl"]["cost"]["mean"] == 12
    assert run(["solve", "toll_road.csv", "--horizon", "3"]) != 0
    assert "Cannot read toll_road.csv" in capsys.readouterr().err


def test_a_posterior_over_models_with_costs_draws_models_with_costs():
    def coin(heads):
        return po.MDP([[[1 - heads, heads]]] * 2, [[0], [1]], costs=True)

    posterior = po.Posterior(2, 1, prior=po.Parametric(coin, {"heads": stats.uniform(0.7, 0.1)}))
    for model in (posterior.mean(), posterior.sample(rng=0), posterior.sample(3, rng=0)):
        assert po.solve(model, po.Horizon(2)).value == pytest.approx(0.75, abs=0.05)
    found = po.infer(posterior, po.AverageReward(), draws=5)
    assert found.to_dict()["objective"] == "average cost"


def test_the_range_that_a_comparison_is_given_is_one_of_costs():
    options = {"steps": 20, "runs": 1, "objective": po.Horizon(5), "agents": "psrl:rewards=beta"}
    costly = po.compare(shop(), reward_range=(0, 30), **options)
    paying = po.compare(shop(False), reward_range=(-30, 0), **options)
    assert costly.regret["psrl:rewards=beta"] == paying.regret["psrl:rewards=beta"]
    with pytest.raises(po.InputError, match="The cost of state 0, action 0 is outside"):
        po.MDP([[[1.0]]], [[3]], costs=True, reward_range=(0, 1))


def test_a_component_keeps_its_column_whatever_its_name():
    names = ["time", "step", "value"]
    model = po.MDP.from_function((7, 8, 9), ["a"], lambda s, a: [(1, s, 1)], components=names)
    solution = po.solve(model, po.Horizon(2))
    table = solution.to_frame()
    assert list(table) == ["step", "time", "state_step", "state_value", "action", "value"]
    assert table.value.tolist() == [2, 1]
    assert solution.simulate()[["time", "state_time"]].values.tolist() == [[0, 7], [1, 7]]


@pytest.mark.parametrize(
    ("start", "actions", "message"),
    [({}, ["a"], "empty dict"), ((0, []), ["a"], "hashable"), (0, lambda s: 2, r"actions\(0\)")],
)
def test_a_faulty_start_or_list_of_actions_is_refused(start, actions, message):
    with pytest.raises(po.InputError, match=message):
        po.MDP.from_function(start, actions, lambda s, a: [(1, s, 0)])
