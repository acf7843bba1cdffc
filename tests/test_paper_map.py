"""Each row of the map of the papers: its calls, on the case that it names."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import posterity as po

MAP = (Path(__file__).parent.parent / "docs/paper-map.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| (.+?) \| (.*?`.*?) \|", MAP, re.M))
CASES = {}
TOY, RIVER = po.environment("toy"), po.riverswim()
TOY_PRIOR = po.recipe("psrl:prior=toy").finite_prior
WINS = np.array([[[1, -1], [-1, 1]]])
PENNIES = po.Game(np.ones((1, 2, 2, 1)), [WINS, -WINS], objective=po.Discounted(0.5))
SMALL = {"steps": 2000, "runs": 4, "draws": 4}


def row(*starts):
    def register(case):
        CASES.update(dict.fromkeys(starts, case))
        return case

    return register


def falls(study, *errors):
    return all(study.curves[e][:, -1].mean() < study.curves[e][:, 0].mean() / 2 for e in errors)


def stepped(name, model, objective, steps, **options):
    """An agent after some steps, and its actions in them."""
    sizes = {"states": len(model.states), "actions": len(model.actions)}
    agent = po.agent(
        name, objective=objective, reward_range=model.reward_range, rng=0, **sizes, **options
    )
    env, actions = po.to_gymnasium(model, objective), []
    state, _ = env.reset(seed=0)
    for _ in range(steps):
        actions.append((state, action := agent.act(state)))
        after, reward, _, is_cut, _ = env.step(action)
        agent.observe(state, action, reward, after, truncated=is_cut)
        state = env.reset()[0] if is_cut else after
    return agent, np.array(actions)


def share_optimal(name, model, objective, steps=600, **options):
    states, actions = stepped(name, model, objective, steps, **options)[1][steps // 2 :].T
    return np.mean(po.solve(model, objective).policy[states] == actions)


@row("V, Q")
def values():
    solution = po.solve(TOY)
    np.testing.assert_allclose(33 * solution.q, [[82, 67], [31, 52]])
    np.testing.assert_allclose(33 * po.evaluate(TOY, solution.policy).values, [82, 52])


@row("(1):")
def distance():
    moved = po.environment("toy:theta1=0.3")
    squares = (0.2**0.5 - 0.3**0.5) ** 2 + (0.8**0.5 - 0.7**0.5) ** 2
    assert po.hellinger(TOY, moved, [[1, 1], [0, 1]]) == pytest.approx(squares**0.5)


@row("(2):")
def sure_visits():
    chain = po.MDP(
        [[[0.9, 0.1]], [[0.3, 0.7]]], [[0], [0]]
    )  # each state's least chance is .3 or .1
    np.testing.assert_allclose(po.distance_weights(chain), [[0.75], [0.25]])


@row("Definition 2.1")
def assumptions():
    found = po.check_assumptions(TOY, prior=TOY_PRIOR)
    assert all(finding.holds for finding in found.findings)


@row("(8), (16)")
def rate():
    study = po.contraction(TOY, "epsilon-ts:prior=toy,exploration=t^-0.25", **SMALL)
    assert study.rates["distance"].slope < -0.25


@row("(9) to (11)")
def values_and_regret():
    study = po.contraction(TOY, "epsilon-ts:prior=toy", policy=[1, 1], **SMALL)
    assert falls(study, "value_error", "policy_value_error")
    assert not study.curves["regret"].any()
    posterior = stepped("epsilon-ts:prior=toy", TOY, TOY.objective, 300)[0].posterior
    low, high = po.infer(posterior, policy=[1, 1], draws=200).regret.interval(0.99)
    assert low < 82 / 33 - po.evaluate(TOY, [1, 1]).value < high


@row("Lemma 2.2")
def episodes():
    weights = po.distance_weights(TOY, po.Horizon(2), policy=[0, 0], decay=0.5)
    np.testing.assert_allclose(weights, np.array([[1 + 0.5 * 0.4, 0], [0.5 * 0.6, 0]]) / 1.5)
    study = po.contraction(TOY, "epsilon-ts:prior=toy", po.Horizon(5), against="episodes", **SMALL)
    assert study.times[-1] == 400
    assert falls(study, "distance")


@row("Algorithm 1")
def algorithm_1():
    agent, _ = stepped("epsilon-ts:prior=toy,exploration=0.2", TOY, TOY.objective, 5)
    assert agent.probabilities(0, draws=20) == pytest.approx({0: 0.9, 1: 0.1})
    task = {"states": 2, "actions": 2, "objective": TOY.objective, "reward_range": (0, 2)}
    study = po.Study.create(None, **task)
    assert 0 < study.decide("first", "subject", 0).probability < 1


@row("Its sequence of priors")
def priors():
    agent, _ = stepped("epsilon-ts", TOY, TOY.objective, 20)
    agent.replace_prior(po.Dirichlet(1e6))
    assert agent.posterior.transitions == 20
    np.testing.assert_allclose(agent.posterior.mean().transitions, 0.5, atol=1e-3)


@row("(15):")
def suboptimal_actions():
    assert po.check_assumptions(TOY)["action-gap"].numbers["gap"] == pytest.approx(5 / 11)
    study = po.contraction(TOY, "epsilon-ts:prior=toy,exploration=t^-0.25,rewards=known", **SMALL)
    assert study.suboptimal[:, -1].mean() == pytest.approx(study.exploration[-1] / 2, rel=0.15)


@row("(17):")
def distance_of_games():
    game, other = po.coordination(0, 0), po.coordination(0, 1)
    assert po.hellinger(game, other, po.distance_weights(game)) == pytest.approx((2 / 4) ** 0.5)


@row("Section 4's forms")
def contraction_of_games():
    game = po.random_game(2, 2, kind="cooperative")
    assert po.check_assumptions(game)["recurrent"].holds
    study = po.contraction(game, "ds-psrl:exploration=1", steps=2000, runs=2, draws=2)
    assert falls(study, "distance", "value_error", "shared_regret")


@row("Cooperative, competitive")
def kinds():
    found = po.coordination().kind, PENNIES.kind, po.random_game().kind
    assert found == ("cooperative", "zero-sum", "general-sum")


@row("(18):", "(19):")
def equilibria():
    assert po.solve(PENNIES).nash
    assert po.solve(PENNIES).adversarial
    assert not po.evaluate(PENNIES, [[0], [0]]).nash
    assert not po.solve(po.coordination()).adversarial


@row("Assumption 4.1")
def best_responses():
    assert po.solve(po.random_game(2, 2)).assumption_4_1
    assert not po.check_assumptions(po.random_game(2, 2, 3))["best-responses"].holds


@row("(20), (21)")
def regrets_in_games():
    game, agent = po.random_game(2, 2, kind="zero-sum", seed=1), "ds-psrl:exploration=1"
    run = po.play(game, agent, steps=1000)
    for found in (
        po.infer_game(run.posterior, game.objective, draws=20),
        po.fit_game(run.to_frame(), game.objective, draws=20),
    ):
        assert found.unilateral_regret.mean.max() < 0.1
        assert found.joint_regret.mean.max() < 0.2
    study = po.contraction(game, agent, steps=2000, runs=2, draws=2)
    assert falls(study, "unilateral_regret", "joint_regret")


@row("TSMDP", "The toy and RiverSwim")
def schedules():
    river = po.environment("river:theta=0.9")
    assert po.solve(river).value == pytest.approx(837.5014, abs=1e-4)
    for agent in ("tsmdp", "tsde", "ds-psrl"):
        assert share_optimal(f"{agent}:prior=river", river, river.objective) > 0.9


@row("The glucose example")
def glucose():
    cohort = po.glucose(patients=70, horizon=8)
    agents = {"learns": po.recipe("ds-psrl", prior=po.Linear()), "random": "ds-psrl:exploration=1"}
    reward = po.compare(cohort, agents, runs=1, jobs=1).reward
    assert reward["learns"] > reward["random"]


@row("Fitted Q")
def fitted_q():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(400, 1)), rng.integers(2, size=400)
    log = states, actions, states[:, 0] * actions, rng.normal(size=(400, 1)), np.zeros(400, bool)
    task = {"states": po.Variables(["x"]), "actions": 2, "objective": po.Discounted(0.5)}
    assert list(po.FittedQ(iterations=2).fit(*log, **task)(np.array([[-1.5], [1.5]]))) == [0, 1]


@row("PSRL", "UCRL2", "Regret, and")
def regret():
    for name in ("psrl", "ucrl2"):
        agent, _ = stepped(name, RIVER, po.Horizon(20), 1)
        assert sorted(agent.probabilities(0).values()) == [0, 1]  # it keeps a plan all episode
    for objective in (po.Horizon(20), po.AverageReward()):
        found = po.compare(RIVER, "psrl,ucrl2", objective, runs=4, jobs=1).regret
        assert found["psrl"].mean() < found["ucrl2"].mean() / 5


@row("Their Dirichlet")
def conjugate_priors():
    posterior = po.Posterior(
        2, 1, prior=po.Dirichlet(), rewards=po.NormalGamma(), reward_range=(0, 1)
    )
    posterior.update([0] * 3, [0] * 3, [0.0] * 3, [1] * 3)
    drawn = posterior.sample(400, rng=0)
    assert stats.kstest(drawn.transitions[:, 0, 0, 1], stats.beta(3.5, 0.5).cdf).pvalue > 0.01
    assert posterior.mean().rewards[0, 0] == pytest.approx(1 / 4)


@row("A prior that is wrong")
def wrong_prior():
    misled = po.recipe("psrl", prior=po.Dirichlet(counts=2 * RIVER.transitions[:, ::-1]))
    curves = po.compare(RIVER, {"misled": misled}, runs=4, jobs=1).regret_curves["misled"]
    assert curves[:, -1].mean() < 1.2 * curves[:, curves.shape[1] // 2].mean()


def test_every_row_has_a_case_that_makes_its_calls():
    assert len(ROWS) > 20
    for name, calls in ROWS.items():
        [case] = {case for start, case in CASES.items() if name.startswith(start)}
        for call in re.findall(r"`(?:\w+\.)?(\w+)`", calls):
            assert call in inspect.getsource(case), name


@pytest.mark.slow
@pytest.mark.parametrize("case", dict.fromkeys(CASES.values()), ids=lambda case: case.__name__)
def test_a_row_of_the_map(case):
    case()
