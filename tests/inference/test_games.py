import game_coverage
import numpy as np
import pytest
from scipy import stats

import posterity as po
from posterity.inference import games


def observed(game, each, rng, **options):
    """A posterior after `each` observations of every state and joint action."""
    options = options or {"rewards": game.rewards}
    posterior = po.Posterior(game.states, game.actions, players=game.players, **options)
    counts = rng.multinomial(each, game.matrix)
    pairs, successors = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
    states, joint = np.divmod(pairs, len(game.space.actions))
    posterior.update(
        [game.states[at] for at in states],
        [game.space.actions[at] for at in joint],
        game.payoffs[:, states, joint].T,
        [game.states[at] for at in successors],
    )
    return posterior


def test_a_value_has_its_closed_form_posterior():
    game = po.coordination()
    prior = po.Dirichlet(1, possible=game.transitions > 0)
    posterior = po.Posterior(
        game.states, game.actions, players=game.players, rewards=game.rewards, prior=prior
    )
    posterior.update(
        ["hunt"] * 30, [("left", "left")] * 30, np.zeros((30, 2)), ["feast"] * 9 + ["hunt"] * 21
    )
    found = po.infer_game(posterior, po.Horizon(2), policies=[[0, 0], [0, 0]], draws=500)
    assert stats.kstest(found.value.draws[:, 1], stats.beta(10, 22).cdf).pvalue > 0.01
    document = found.to_dict()
    assert document["equilibrium_value"] is None
    assert "has 0" in document["withheld"]["equilibrium_value"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_intervals_cover_games_drawn_from_the_prior(kind):
    rng, covered = np.random.default_rng(0), []
    for _ in range(25):
        game = po.random_game(3, 2, kind=kind, concentration=1 / 3, seed=rng)
        found = po.infer_game(observed(game, 100, rng), game.objective, draws=40)
        truth = po.solve(game, near=found.equilibrium)
        low, high = found.equilibrium_value.interval(0.8)
        covered.append(low[0] <= truth.value[0] <= high[0])
        assert found.failed == 0
    assert 0.55 < np.mean(covered) < 0.97


def test_more_data_means_less_exploitability_and_fewer_switches():
    game, rng = po.random_game(seed=1), np.random.default_rng(0)
    few, many = (
        po.infer_game(observed(game, n, rng), game.objective, draws=60) for n in (10, 3000)
    )
    assert many.exploitability.mean < few.exploitability.mean / 5
    assert many.joint_regret.mean.max() < few.joint_regret.mean.max() / 5
    assert many.switched < few.switched
    assert "logit path" in many.selection


def test_regret_20_is_blind_at_a_fully_mixed_equilibrium():
    pennies = np.array([[[1, -1], [-1, 1]]])
    game, objective = po.Game(np.ones((1, 2, 2, 1)), [pennies, -pennies]), po.Discounted(0.5)
    heads = po.evaluate(game, [[0], [0]], objective)
    unilateral, joint, _ = games.regrets(po.solve(game, objective), [heads, heads])
    assert unilateral == pytest.approx([0, 0])
    assert joint == pytest.approx([2, 2])
    assert heads.exploitability == pytest.approx(4)


@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_rewards_are_learned_and_keep_their_kind(kind):
    game = po.random_game(2, 2, kind=kind)
    posterior = observed(game, 500, np.random.default_rng(0), kind=kind, reward_range=(-1, 1))
    for drawn in (posterior.sample(rng=0), posterior.mean()):
        assert drawn.kind == kind
        np.testing.assert_allclose(drawn.rewards, game.rewards, atol=0.03)
        np.testing.assert_allclose(drawn.transitions, game.transitions, atol=0.12)


def test_a_parametric_prior():
    game = po.coordination(0.3, 0.7)
    prior = po.Parametric(lambda left: po.coordination(left, 1 - left), {"left": stats.uniform()})
    posterior = observed(game, 200, np.random.default_rng(0), rewards=game.rewards, prior=prior)
    found = po.infer_game(posterior, game.objective, draws=100)
    low, high = found.equilibrium_value.interval(0.99)
    assert low[0] < po.solve(game).value[0] < high[0] < low[0] + 0.6
    assert found.to_dict()["policy"][0]["hunt"] == {"right": 1}


def test_failed_draws_are_counted(monkeypatch):
    game, solve, calls = po.random_game(), games.solve_game, iter(range(100))

    def sometimes(*arguments):
        if next(calls) % 4 == 3:
            raise po.ConvergenceError
        return solve(*arguments)

    monkeypatch.setattr(games, "solve_game", sometimes)
    found = po.infer_game(observed(game, 20, np.random.default_rng(0)), game.objective, draws=20)
    assert (found.failed, len(found.equilibrium_value), len(found.value)) == (0.25, 15, 20)
    assert "25.0% of draws" in found.withheld["joint_regret"]


def test_a_refused_step_teaches_nothing():
    posterior = po.Posterior(2, [2, 2], players=2, kind="zero-sum", reward_range=(-1, 1))
    for step, message in [
        ((0, (0, 1), (1, 1), 1), "not zero-sum"),
        ((0, (0, 2), (1, -1), 1), "Unknown action"),
        ((0, (0, 1), 1, 1), "for each of the players"),
    ]:
        with pytest.raises(po.InputError, match=message):
            posterior.update(*step)
    assert not posterior.visits.any()


@pytest.mark.slow
def test_the_reproduction():
    result = po.reproduce("games", runs=12)
    rows = {(row.case, row.method): row.mean for row in result.rows}
    for kind in ("cooperative", "zero-sum", "general-sum"):
        assert rows[kind, "distance-slope"] == pytest.approx(-0.5, abs=0.04)
    assert rows["zero-sum", "exploitability-slope"] < -0.35
    assert rows["tied", "miscoordination-separate"] == pytest.approx(1 / 3, abs=0.18)
    assert rows["tied", "miscoordination-shared"] == rows["tied", "regret-21-shared"] == 0
    assert len(result.plot()["games"].axes) == 4


@pytest.mark.slow
def test_the_reproduction_is_the_same_on_two_processes(monkeypatch):
    monkeypatch.setattr("posterity.experiments.papers.games._RUNS_FOR_A_PROCESS", 1)
    one, two = (po.reproduce("games", runs=2, jobs=jobs).to_frame() for jobs in (1, 2))
    assert one.equals(two)


def test_the_rule_named_is_the_one_that_the_draws_used():
    # With no data the players' mean rewards are equal, though those of no draw are.
    posterior = po.Posterior(2, [2, 2], players=2, reward_range=(0, 1))
    found = po.infer_game(posterior, po.Discounted(0.5), draws=10)
    assert found.equilibrium.game.kind == "cooperative"
    assert "of draws, Newton's method" in found.selection
    assert "the best joint policy" not in found.selected_by
    assert sum(found.selected_by.values()) == pytest.approx(1)
    with pytest.raises(po.InputError, match="nothing to plot"):
        found.plot()


def test_a_returned_game_must_list_its_actions_in_the_same_order():
    prior = po.Parametric(po.coordination, stats.uniform())
    with pytest.raises(po.InputError, match="same order"):
        po.Posterior(["hunt", "feast"], [["right", "left"]] * 2, players=2, prior=prior)


def test_the_distance_between_games_is_equation_17():
    game, *others = (po.random_game(3, 2, 3, seed=seed) for seed in range(3))
    weights = po.distance_weights(game)
    expected = [
        np.sqrt((weights * ((game.transitions**0.5 - other.transitions**0.5) ** 2).sum(-1)).sum())
        for other in others
    ]
    assert po.hellinger(game, others[0], weights) == pytest.approx(expected[0])
    assert po.hellinger(others, game, weights) == pytest.approx(expected)
    for other, message in [(game.mdp(), "another game"), (po.random_game(3, 2), "the same")]:
        with pytest.raises(po.InputError, match=message):
            po.hellinger(game, other, weights)


def test_a_joint_action_is_sure_only_if_every_player_explores():
    game = po.Game(np.ones((1, 2, 3, 1)), np.zeros((2, 1, 2, 3)), objective=po.Discounted(0.5))
    found = po.check_assumptions(game, exploration=0.1)["recurrent"]
    assert found.numbers["least_share"] == pytest.approx(0.1 / 2 * 0.1 / 3)


def test_a_games_weights_over_episodes_follow_each_players_policy():
    policies = [[[0.25, 0.75]] * 2, [1, 0]]
    weights = po.distance_weights(po.coordination(0.2, 0.8), po.Horizon(2), policy=policies)
    feast = 0.75 * 0.8
    visits = np.array([[0, 1 + (1 - feast) / 2], [feast / 2, 0]])  # [state, second action]
    np.testing.assert_allclose(weights, np.einsum("a,sb->sab", [0.25, 0.75], visits) / 1.5)


def test_a_games_assumptions():
    parameters = dict.fromkeys(["left", "right"], stats.uniform(0.1, 0.8))
    tied = po.check_assumptions(po.coordination(), prior=po.Parametric(po.coordination, parameters))
    assert tied["bounded-ratio"].numbers == pytest.approx({"c": 0.2, "d": 1.8})
    assert not tied["action-gap"].holds
    assert tied["best-responses"].holds
    game = po.random_game(2, 2, 3)
    three = po.check_assumptions(observed(game, 50, np.random.default_rng(0)), game.objective)
    assert three["connected-in-data"].holds
    assert three["action-gap"].holds is None
    assert three["best-responses"].numbers["violation"] > 0


@pytest.mark.slow
def test_a_games_posterior_contracts_at_the_usual_rate():
    game, uniform = po.random_game(2, 2, kind="zero-sum"), np.full((2, 2, 2), 0.5)
    agent = "ds-psrl:exploration=1,rewards=known"
    study = po.contraction(game, agent, steps=4000, runs=8, draws=2, policy=uniform)
    for error in ("distance", "value_error", "policy_value_error"):
        assert study.rates[error].slope == pytest.approx(-0.5, abs=0.15)
    assert len(study.plot().axes) == 7


def test_a_games_contraction_over_episodes_with_a_parametric_prior():
    prior = po.Parametric(lambda left: po.coordination(left, 0.2), {"left": stats.uniform()})
    agent = po.recipe("psrl", prior=prior, rewards="known")
    options = {"steps": 400, "runs": 2, "draws": 1, "theta": [0.7], "against": "episodes"}
    study = po.contraction("coordination:left=0.7,right=0.2", agent, po.Horizon(4), **options)
    assert study.times[-1] == 100
    assert study.curves["parameter_error"][:, -1].max() < 0.1
    with pytest.raises(po.InputError, match="keeps no posterior"):
        po.contraction("coordination", "ucrl2")


def test_a_draws_parameters_are_those_of_its_game():
    game, left = po.coordination(0.3, 0.7), [[0, 0], [0, 0]]
    prior = po.Parametric(lambda p: po.coordination(p, 0.7), {"p": stats.uniform()})
    for own in (prior, None):
        posterior = observed(game, 20, np.random.default_rng(0), rewards=game.rewards, prior=own)
        found = po.infer_game(posterior, po.Horizon(2), policies=left, draws=10)
        drawn = found.parameters
        catches = drawn["p"].draws if own else drawn["transitions"].draws[:, 0, 0, 0, 1]
        np.testing.assert_allclose(found.value.draws[:, 0], catches)


@pytest.mark.slow
def test_intervals_cover_where_every_action_ties():
    game = game_coverage.cases(seed=5)["all tied, cooperative"]
    rng, shares = np.random.default_rng(0), []
    for _ in range(12):
        found = game_coverage.trial(game, game_coverage.observed(game, 50, True, rng), 60, rng)
        values, truth = found["equilibrium"]
        pairs = [*found.values(), (po.Draws(values.draws), truth)]
        shares.append([game_coverage.holds(*pair) for pair in pairs])
    *reported, central = np.mean(shares, axis=0)
    assert min(reported) >= 0.75
    assert central < 0.5
