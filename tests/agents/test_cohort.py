"""Agents with continuous states: by hand, in `compare`, and on the command line."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from continuous_oracles import episode_rewards
from threadpoolctl import threadpool_info, threadpool_limits

import posterity as po
from posterity.agents.cohort import TrackRecord
from posterity.cli.app import run
from posterity.experiments.papers import glucose as table_two
from posterity.solvers.fitted_values import FittedValues

GLUCOSE = po.glucose(horizon=20)
TOLD = {"states": GLUCOSE.states, "actions": 2, "objective": GLUCOSE.objective, "rng": 0}
KNOWN = {"rewards": GLUCOSE.rewards, "prior": po.Linear(GLUCOSE.features)}


def stepped(agent, steps, patients=70):
    rng = np.random.default_rng(1)
    states = GLUCOSE.first_states(patients, rng)
    for _ in range(steps):
        seen = GLUCOSE.step(states, agent.act(states), rng)
        agent.observe(*seen)
        states = seen.next_states
    return states


class Noting:
    """The default planner, noting how many plans it has made."""

    plans = 0

    def plan(self, model, objective, rng, earlier=None):
        self.plans += 1
        return earlier or FittedValues().plan(model, objective, rng)

    replan = plan


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("epsilon-ts", range(2, 25)),
        ("ds-psrl", [2, 4, 8, 16]),
        ("psrl", [2, 3, 5, 9, 17, 21]),
        ("tsde", [2, 4, 7, 11, 16, 22]),
    ],
)
def test_schedules_count_the_cohorts_steps(name, steps):
    planner, planned = Noting(), []
    agent = po.agent(name, planner=planner, **TOLD, **KNOWN)
    for step in range(1, 25):
        stepped(agent, 1)
        planned += [step] * (planner.plans - len(planned))
    assert planned == list(steps)  # at step 1 there is nothing to draw from


def test_each_subject_has_its_own_coin_and_probabilities_are_exact():
    agent = po.agent("ds-psrl", exploration=0.3, **TOLD, **KNOWN)
    assert agent.probabilities(np.zeros(7)) == {0: 0.5, 1: 0.5}
    stepped(agent, 10)
    high = [250, 0, 0, 250, 0, 0, 0]
    assert agent.probabilities(high) == pytest.approx({0: 0.15, 1: 0.85})
    assert agent.act([high] * 5000).mean() == pytest.approx(0.85, abs=0.02)


def test_probabilities_of_a_new_plan_are_the_posteriors():
    rng = np.random.default_rng(3)
    told = {"states": po.Variables(1), "actions": ["a", "b"], "objective": po.Horizon(1)}
    agent = po.agent("epsilon-ts", prior=po.Linear(["action"]), exploration=0, **told)
    actions, x = np.array(["a", "b"] * 15), rng.normal(size=(30, 1))
    agent.observe(x, actions, 0.4 * (actions == "b") + rng.normal(size=30), x / 2)
    chance = agent.probabilities([0.0], draws=500)["b"]
    assert 0.55 < chance < 0.99
    row = agent.posterior.parameters(abs(2 * chance - 1)).loc["rewards", "action"]
    assert abs(row.low) < 0.15 * (row.high - row.low)  # that quantile of the effect is near 0


def test_algorithm_one_learns_glucose():
    model = po.glucose(horizon=30)
    result = po.compare(model, ["epsilon-ts:exploration=0"], runs=6, seed=3)
    assert result.regret is None
    assert -23 < result.reward["epsilon-ts:exploration=0"].mean() < -17


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "actions", "solved"),
    [("Pendulum-v1", [-2, 0, 2], -400), ("CartPole-v1", 2, 475), ("MountainCar-v0", 3, -199)],
)
def test_told_nothing_the_default_solves_classic_control(name, actions, solved):
    env = gymnasium.make(name)
    objective = po.Horizon(env.spec.max_episode_steps)
    agent = po.agent(states=env.observation_space, actions=actions, objective=objective, rng=50)
    totals = episode_rewards(env, agent, 9, seed=50)
    assert sum(total >= solved for total in totals[5:]) >= 3, totals


@pytest.mark.slow
def test_an_agent_that_looks_far_ahead_resumes_bit_for_bit(tmp_path):
    def totals(is_broken):
        env, found = gymnasium.make("MountainCar-v0"), []
        told = {"states": env.observation_space, "actions": 3, "objective": po.Horizon(200)}
        agent = po.agent(prior=po.GaussianProcess(40), rng=0, **told)
        for episode in range(7):
            found += episode_rewards(env, agent, 1, seed=episode)
            if is_broken:
                agent.save(tmp_path / "agent")
                agent = po.load_agent(tmp_path / "agent")
        return found, agent.learner.learner.rule.to_arrays(), agent.rng.random()

    np.testing.assert_equal(totals(False), totals(True))


def test_a_slow_plan_stays_after_a_good_episode_and_goes_during_a_very_bad_one():
    record = TrackRecord(rows_at_draw=1000)
    ends = [record.is_due(total, True, 1000) for total in (-12, -8, -11, -9)]
    assert ends == [True, False, True, False]
    assert record.is_due(-9, True, 1300)  # good, but the data have grown
    during = [record.is_due(-1, False, 1000) for _ in range(15)]
    assert during.index(True) + 1 == 13  # the mean is −9.8, and the sd 1.5
    assert record.needs_full_plan


def test_a_hand_stepped_agent_is_the_one_that_compare_runs():
    agents = {"named": "ds-psrl", "own": partial(po.agent, "ds-psrl", prior=KNOWN["prior"])}

    def own(states, actions, objective, rewards, rng):
        return agents["own"](
            states=states, actions=actions, objective=objective, rewards=rewards, rng=rng
        )

    for patients in (1, 20):
        model = po.glucose(patients, 20)
        rewards = po.compare(model, agents | {"own": own}, steps=20, runs=1).reward
        assert rewards["named"] == rewards["own"]


def test_subjects_who_terminate_leave_the_cohort():
    class Idle:
        def act(self, states):
            return [0] * len(states)

        def observe(self, *_, **__):
            pass

    model = po.ContinuousMDP(
        po.Variables(1),
        1,
        dynamics=lambda states, *_: states - 1,
        rewards=lambda states, *_: np.ones(len(states)),
        start=lambda count, rng: np.arange(count) + 1.0,
        terminal=lambda states: states[:, 0] == 0,
        subjects=4,
    )
    curve = po.compare(model, Idle, po.UntilTerminal(), steps=5, runs=1).reward_curves["Idle"][0]
    assert curve.tolist() == [1, 1.75, 2.25, 2.5, 3.5]


def test_a_saved_agent_keeps_what_it_learned(tmp_path):
    agent = po.agent("ds-psrl", planner=po.FittedQ(tuples=60, trees=2), **TOLD, **KNOWN)
    states = stepped(agent, 3)
    agent.save(tmp_path / "agent")
    with pytest.raises(po.InputError, match="rewards holds code"):
        po.load_agent(tmp_path / "agent")
    resumed = po.load_agent(tmp_path / "agent", rewards=GLUCOSE.rewards)
    assert np.allclose(resumed.posterior.parameters().high, agent.posterior.parameters().high)
    assert resumed.learner.learner.schedule.steps == resumed.learner.steps == 3
    assert resumed.rng.bit_generator.state == agent.rng.bit_generator.state
    assert resumed.act(states).shape == (70,)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("epsilon-ts", KNOWN),
        ("psrl", {"prior": po.GaussianProcess(20)}),
        ("tsde", KNOWN | {"planner": po.FittedQ(iterations=2, tuples=60, trees=2)}),
    ],
)
def test_a_saved_agent_resumes_bit_for_bit(name, options, tmp_path):
    unbroken, broken = (po.agent(name, **TOLD, **options) for _ in range(2))
    code = {"rewards": GLUCOSE.rewards} if "rewards" in options else {}
    for steps in (1, 5, 3, 2):
        assert (stepped(unbroken, steps) == stepped(broken, steps)).all()
        broken.save(tmp_path / "agent")
        broken = po.load_agent(tmp_path / "agent", **code)
    one, other = (a.learner.learner.rule.to_arrays() for a in (unbroken, broken))
    np.testing.assert_equal(one, other)
    assert len(one) > 1
    assert broken.rng.bit_generator.state == unbroken.rng.bit_generator.state


def test_a_damaged_plan_is_refused():
    policy = po.plan(GLUCOSE, po.Horizon(3))
    arrays = policy.to_arrays()
    states = GLUCOSE.first_states(50, np.random.default_rng(0))
    assert (policy.from_arrays(policy.space, arrays).q(states) == policy.q(states)).all()
    for name in ("states", "projector", "coefficients", "metric", "bumps"):
        with pytest.raises(po.InputError, match="damaged"):
            policy.from_arrays(policy.space, arrays | {name: arrays[name][:, 1:]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: po.agent("ucrl2", **TOLD), "needs finite states"),
        (lambda: po.agent("tsmdp", **TOLD), "needs finite states"),
        (lambda: po.agent("psrl", prior=po.Dirichlet(), **TOLD), "may be Linear"),
        (lambda: po.agent("psrl", terminal=[3], **TOLD), "terminal is a function"),
        (lambda: po.compare("riverswim", "psrl:prior=gp"), "for continuous states"),
        (lambda: po.compare("Pendulum-v1", objective=po.Horizon(9)), "as a grid"),
        (lambda: po.compare("Pendulum-v1", None, po.Horizon(9), actions=[3]), "not in the env"),
        (lambda: po.solve(GLUCOSE), "plan"),
        (lambda: po.write_model(GLUCOSE, "unwritten.npz"), "table of transitions"),
    ],
)
def test_what_makes_no_sense_is_refused(make, message):
    with pytest.raises(po.InputError, match=message):
        make()


@pytest.mark.parametrize(
    "command",
    [
        "glucose:horizon=5 --runs 2",
        "Pendulum-v1 --actions -2,0,2 --horizon 10 --agents psrl --steps 20 --runs 1",
        "CartPole-v1 --discount 0.8 --agents ds-psrl:prior=linear --steps 70 --runs 1",
    ],
)
def test_compare_on_the_command_line(command, capsys):
    assert run(["compare", *command.split(), "--json"]) == 0
    for found in json.loads(capsys.readouterr().out)["agents"].values():
        assert found["regret"] is None
        assert 0 < abs(found["reward"]["mean"]) < 400


@pytest.mark.slow
def test_reproduction_has_twelve_rows_whatever_the_jobs(monkeypatch):
    small = po.FittedQ(iterations=1, tuples=30, trees=1)
    monkeypatch.setattr(table_two, "_FQI", small)
    for name in ("epsilon-ts", "ds-psrl"):
        options = table_two.THEIRS[name].options | {"planner": small}
        monkeypatch.setitem(table_two.THEIRS, name, po.recipe(name, **options))
    one, two = (po.reproduce("glucose", runs=1, jobs=jobs) for jobs in (1, 2))
    rows = {(row.case, row.method): row for row in one.rows}
    assert [row.mean for row in one.rows] == [row.mean for row in two.rows]
    assert len(rows) == 12
    assert rows["T50", "gold"].published == -23.18
    assert rows["T50", "default"].published is None
    assert -33 < rows["T50", "default-greedy"].mean < rows["T30", "default-greedy"].mean
    assert one.plot()["reward"].axes


def test_the_default_is_psrl_since_there_are_no_visits_to_count():
    assert po.agent(**TOLD, **KNOWN).spec.name == "psrl"
    result = po.compare("glucose", ["default", "psrl"], steps=3, runs=1)
    np.testing.assert_array_equal(*result.reward_curves.values())
    with pytest.raises(po.InputError, match="needs finite states"):
        po.agent("pooled-ucb", **TOLD)


def test_the_default_takes_the_options_of_continuous_states_in_compare():
    agents = ["default:prior=linear", "psrl:prior=linear", po.recipe()]
    result = po.compare("glucose", agents, steps=3, runs=1)
    assert result.agents == [*agents[:2], "default"]
    np.testing.assert_array_equal(*(result.reward_curves[name] for name in agents[:2]))
    with pytest.raises(po.InputError, match="such as weak-prior-psrl"):
        po.recipe(prior=po.Dirichlet(1))


def test_an_agent_plans_on_one_blas_thread_and_then_gives_the_rest_back():
    """The number of threads changes the rounding, and with it the run that a seed gives."""

    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    class Watching(Noting):
        def plan(self, *arguments):
            while_planning.update(threads())
            return super().plan(*arguments)

    while_planning = set()
    with threadpool_limits(3, "blas"):
        assert threads() == {3}
        stepped(po.agent("ds-psrl", planner=Watching(), **TOLD, **KNOWN), 3)
        assert (while_planning, threads()) == ({1}, {3})


def test_another_prior_meets_all_the_data():
    agent = po.agent("ds-psrl", **TOLD, **KNOWN)
    stepped(agent, 3)
    agent.replace_prior(po.Linear(["glucose"]))
    direct = po.Posterior(GLUCOSE.states, 2, prior=po.Linear(["glucose"]), rewards=GLUCOSE.rewards)
    direct.update(*agent.posterior.seen)
    assert direct.transitions == 210
    assert agent.posterior.parameters().equals(direct.parameters())
