"""The baselines, against their papers' formulas written out in NumPy, and general optimisers."""

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import posterity as po
from posterity.agents.baselines.dirichlet import _highest, opsrl_constants
from posterity.agents.baselines.exact_quantile import upper_quantile
from posterity.agents.baselines.imed_rl import least_divergence
from posterity.agents.baselines.kl_ucrl import highest_mean
from posterity.agents.baselines.ucrl3 import interval_end
from posterity.agents.exploration import greedy_part
from posterity.agents.tabular import count_arrays

PLANNERS = ["ucbvi", "bayes-ucbvi", "opsrl", "rlsvi", "ucrl3", "kl-ucrl", "imed-rl"]
LEARNERS = [*PLANNERS, "optimistic-q", "q-learning"]
STATES, ACTIONS, HORIZON = 4, 2, 3
TASK = {"states": STATES, "actions": ACTIONS, "reward_range": (0, 1), "rng": 0}


def taught(name, seed=0, steps=600, objective=po.Horizon(HORIZON), **options):  # noqa: B008
    """An agent that has planned on random steps, with their visits, mean rewards and shares."""
    agent, rng = po.agent(name, objective=objective, **TASK, **options), np.random.default_rng(seed)
    model = po.random_mdp(STATES, ACTIONS, concentration=0.5, seed=seed)
    followed, totals = np.zeros((STATES, ACTIONS, STATES)), np.zeros((STATES, ACTIONS))
    for _ in range(steps):
        at = rng.integers(STATES), rng.integers(ACTIONS)
        after = rng.choice(STATES, p=model.transitions[at])
        reward = float(rng.random() < model.mean_rewards[at] / 2)
        agent.observe(*at, reward, after)
        followed[at][after] += 1
        totals[at] += reward
    agent.act(0)
    visits = followed.sum(axis=2)
    return agent, visits, totals / visits, followed / visits[..., None]


def values_of(agent):
    return agent.learner.rule.table.values[:, :STATES]


def noise_of(agent):
    return agent.learner.rule.noise.reshape(HORIZON, ACTIONS, STATES).transpose(0, 2, 1)


def induction(q_values):
    """`q_values(stage, next values)`, each capped at the steps that are left."""
    values = np.zeros((HORIZON + 1, STATES))
    for stage in reversed(range(HORIZON)):
        values[stage] = q_values(stage, values[stage + 1]).max(axis=1).clip(0, HORIZON - stage)
    return values


@pytest.mark.parametrize("seed", range(3))
def test_ucbvi_adds_the_practical_bonus(seed):
    agent, n, r, p = taught("ucbvi", seed)
    expected = induction(lambda h, v: r + p @ v + n**-0.5 + (HORIZON - h) / n)
    assert values_of(agent) == pytest.approx(expected)


def test_ucbvi_tells_actions_apart_while_their_values_are_capped():
    agent = po.agent("ucbvi", objective=po.Horizon(1), **TASK | {"states": 1})
    for action, reward in [(0, 0.0), (0, 0.0), (1, 1.0), (1, 1.0), (1, 1.0)]:
        agent.observe(0, action, reward, 0)
    assert agent.act(0) == 1
    assert values_of(agent)[0, 0] == 1


def test_ucbvi_adds_the_published_bonus():
    agent, n, r, p = taught("ucbvi", constants="published", scale=0.01)
    log = np.log(5 * STATES * ACTIONS * 600 / 0.05)

    def q_values(stage, v):
        bonus = np.sqrt(8 * log * (p @ v**2 - (p @ v) ** 2).clip(0) / n)
        bonus += 14 * HORIZON * log / (3 * n) + np.sqrt(8 * HORIZON**2 / n)
        return r + p @ v + 0.01 * bonus

    assert values_of(agent) == pytest.approx(induction(q_values))


def test_with_no_horizon_the_values_settle_on_those_of_the_model():
    agent, _, r, p = taught("ucbvi", objective=po.Discounted(0.8), scale=1e-9)
    solution = po.solve(po.MDP(p, r), po.Discounted(0.8))
    assert np.ptp(values_of(agent)[0] - solution.values) < 0.02


def test_rlsvi_has_the_published_variance():
    agent, n, r, p = taught("rlsvi", constants="published", scale=0.01)
    episode, noise = 600 / HORIZON + 1, noise_of(agent)
    beta = STATES * HORIZON**3 * np.log(2 * HORIZON * STATES * ACTIONS * episode) / 2
    expected = induction(lambda h, v: r + p @ v + 0.01 * np.sqrt(beta / (n + 1)) * noise[h])
    assert values_of(agent) == pytest.approx(expected)


def test_rlsvi_adds_standard_normal_noise_of_the_practical_size():
    agent, n, r, p = taught("rlsvi")
    noise = noise_of(agent)
    spread = lambda stage: ((n + 1) ** -0.5 + (HORIZON - stage) / (n + 1)) / 2  # noqa: E731
    assert values_of(agent) == pytest.approx(
        induction(lambda h, v: r + p @ v + spread(h) * noise[h])
    )


def test_the_noise_of_rlsvi_is_normal_and_independent():
    agent = po.agent("rlsvi", objective=po.Horizon(10_000), **TASK)
    agent.act(0)
    noise = agent.learner.rule.noise.astype(float)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    assert np.cov(noise.T) == pytest.approx(np.eye(STATES * ACTIONS), abs=0.05)


@pytest.mark.slow
def test_bayes_ucbvi_takes_the_quantile_of_the_posterior():
    agent, n, r, p = taught("bayes-ucbvi", steps=120, samples=10_000)
    rng = np.random.default_rng(1)

    def q_values(stage, v):
        shapes = np.dstack([p * n[..., None], np.ones(n.shape)])
        weights = rng.gamma(shapes, size=(40_000, *shapes.shape))
        later = weights @ np.append(v, HORIZON - stage - 1) / weights.sum(axis=-1)
        return np.quantile(rng.beta(1 + n * r, 1 + n - n * r, later.shape) + later, 0.85, axis=0)

    assert values_of(agent) == pytest.approx(induction(q_values), abs=0.015)


def test_opsrl_takes_the_highest_of_its_draws():
    """With one step and one action, the value is the highest of eight Beta(3, 2) draws."""
    task = TASK | {"states": 1, "actions": 1, "objective": po.Horizon(1)}
    agent, highest = po.agent("opsrl", **task), []
    for reward in (1, 1, 0):
        agent.observe(0, 0, reward, 0)
    for _ in range(500):
        agent.learner.rule.plan(agent.learner.posterior, agent.rng)
        highest.append(values_of(agent)[0, 0])
    assert stats.kstest(highest, lambda x: stats.beta.cdf(x, 3, 2) ** 8).pvalue > 0.01


@pytest.mark.parametrize("seed", range(10))
def test_a_draw_of_any_rank_is_found_among_ties(seed):
    draws = np.random.default_rng(seed).integers(12, size=16) * 1.0
    assert [_highest(draws, rank) for rank in range(1, 17)] == sorted(draws, reverse=True)


@pytest.mark.parametrize("tail", [1e-6, 1e-12, 1e-30])
@pytest.mark.parametrize("shapes", [(700, 5), (700, 1e6), (1, 40), (30, 20), (1e5, 1e5)])
def test_a_far_quantile_of_two_outcomes_is_the_beta_distributions(shapes, tail):
    found = upper_quantile(np.array(shapes, float), np.array([3.0, -1.0]), tail)
    assert stats.beta.sf((found + 1) / 4, *shapes) == pytest.approx(tail, rel=0.1, abs=0)


@pytest.mark.parametrize("seed", range(5))
def test_a_far_quantile_of_three_outcomes_is_that_of_an_integral(seed):
    rng = np.random.default_rng(seed)
    shapes, middle = np.append(700.0, rng.integers(3, 3000, 2)), rng.random()
    found = upper_quantile(shapes, np.array([1, middle, 0]), 1e-12)

    def beyond(share):  # of the middle outcome, among the lower two
        needed = (found - share * middle) / (1 - share * middle)
        return stats.beta.pdf(share, *shapes[1:]) * stats.beta.sf(needed, 700, shapes[1:].sum())

    shares = np.linspace(0, 1, 20_001)
    assert integrate.simpson(beyond(shares), x=shares) == pytest.approx(1e-12, rel=0.02, abs=0)


def teach_two_states(agent, n):
    """State 0 pays 1 in a fifth of its visits, and then stays. State 1 pays 0, and stays."""
    steps = np.array([[0, 0, n // 5], [0, 1, n - n // 5], [1, 1, n]])
    rewards = np.array([0.2, 0.0])
    counts = agent.learner.posterior.counts.with_batch(steps, rewards, n * rewards * (1 - rewards))
    learner = agent.learner._replace(posterior=count_arrays(agent.task, counts, dense=False))
    learner.rule.plan(learner.posterior, agent.rng)
    return learner


TWO_STATES = TASK | {"states": 2, "actions": 1, "objective": po.Horizon(2)}


def test_bayes_ucbvi_has_the_published_quantile_and_prior():
    """In state 1 both stages' quantiles are those of Beta distributions."""
    n = 20_000
    learner = teach_two_states(po.agent("bayes-ucbvi:constants=published", **TWO_STATES), n)
    prior = np.ceil(698.4 + np.log(n + 1) / np.log(17 / 16))
    tail = 0.05 / (5 * (np.e * np.pi) ** 3 * 4 * (2 * n + 1) ** 3 * (n + prior) ** 1.5)
    last = stats.beta.isf(tail, 1, 1 + n)
    first = last + last + (2 - last) * stats.beta.isf(tail, prior, n)
    assert learner.rule.table.values[:2, 1] == pytest.approx([first, last], rel=2e-3)
    expected = stats.beta.isf(tail, 1 + n / 5, 1 + n - n / 5)
    assert learner.rule.table.values[1, 0] == pytest.approx(expected, rel=1e-4)


def test_opsrl_has_the_published_constants():
    n, episodes = 10**7, 10**7 + 1
    inflation = 2 * (np.log(12 * 4 / 0.05) + 3 * np.log(np.e * np.pi * (2 * episodes + 1)))
    prior = inflation * (15_331.3 + np.log(episodes) / np.log(17 / 16))
    samples = np.ceil(np.log(2 * 4 * episodes / 0.05) / np.log(2 / (1 + stats.norm.cdf(1))))
    expected = samples, 1, prior, 2, inflation
    assert tuple(opsrl_constants(4, episodes, 0.05)) == pytest.approx(expected, rel=1e-4)

    agent, highest = po.agent("opsrl:constants=published", **TWO_STATES), []
    learner = teach_two_states(agent, n)
    for _ in range(200):
        learner.rule.plan(learner.posterior, agent.rng)
        highest.append(learner.rule.table.values[:2, :2].copy())
    rewards = stats.beta(1 + n / 5 / inflation, 1 + 4 * n / 5 / inflation)
    last, first = np.array(highest)[:, 1, 0], np.array(highest)[:, 0, 1]
    assert stats.kstest(last, lambda x: rewards.cdf(x) ** samples).pvalue > 0.01
    best_weight = stats.beta.ppf(0.5 ** (1 / samples), prior / inflation, n / inflation)
    assert np.median(first) == pytest.approx(2 * best_weight, rel=2e-3)


@pytest.mark.slow
def test_in_a_large_model_with_endings_opsrl_learns_as_well_from_fewer_plans():
    rng, states = np.random.default_rng(0), 200
    transitions = np.zeros((states + 1, 2, states + 1))
    following = rng.integers(states, size=(states, 2))
    transitions[np.arange(states)[:, None], [0, 1], following], transitions[..., -1] = 0.9, 0.1
    transitions[-1, :, -1], start = 1, np.append(np.full(states, 1 / states), 0)
    model = po.MDP(transitions, rng.random((states + 1, 2)), start, terminal=[states])
    agents = ["opsrl", "opsrl:schedule=episode", "random"]
    regret = po.compare(model, agents, po.Discounted(0.9), steps=20_000, runs=1).regret
    fewer, full, uniform = (regret[agent][0] for agent in agents)
    assert fewer != full
    assert fewer < 1.1 * full < 0.75 * uniform


@pytest.mark.parametrize("seed", range(20))
def test_the_best_mean_within_a_divergence_is_a_general_optimisers(seed):
    rng = np.random.default_rng(seed)
    values, radius, seen = rng.normal(size=5), 10 ** rng.uniform(-3, 0.5), rng.integers(1, 6)
    tallies = rng.integers(1, 200, seen) ** rng.integers(1, 3, seen) * 1.0
    p = np.append(tallies, np.zeros(5 - seen)) / tallies.sum()
    best = optimize.minimize(
        lambda q: -q @ values,
        0.999 * p + 0.0002,
        bounds=[(1e-12, 1)] * 5,
        constraints=[
            {"type": "eq", "fun": lambda q: q.sum() - 1},
            {"type": "ineq", "fun": lambda q: radius - special.rel_entr(p, q).sum()},
        ],
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    found = highest_mean(np.arange(seen, dtype=np.uint32), tallies, values, values.max(), radius)
    assert found == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize(("mean", "target"), [(0.2, 0.5), (0.5, 0.51), (0.9, 0.999), (0.0, 0.3)])
def test_the_least_divergence_of_a_coin_is_to_another_coin(mean, target):
    masses = np.array([1 - mean, mean])
    expected = special.rel_entr(masses, [1 - target, target]).sum()
    assert least_divergence(np.arange(2.0), masses, target, 1.0) == pytest.approx(expected, 1e-3)


def test_imed_rl_on_a_bandit_takes_the_arm_of_least_index():
    task = TASK | {"states": 1, "actions": 3, "objective": po.AverageReward()}
    agent, rng = po.agent("imed-rl", **task), np.random.default_rng(0)
    n, wins = np.ones(3), np.array([0.0, 1.0, 1.0])
    for arm in range(3):
        agent.observe(0, arm, wins[arm], 0)
    rewards = np.array([0, 1, 0.5])  # the last is the imagined one

    def divergence(masses, target):
        def dual(rate):
            return -masses @ np.log1p(rate * (target - rewards))

        return -optimize.minimize_scalar(dual, bounds=(0, 1 / (1 - target))).fun

    for _ in range(300):
        masses = np.column_stack([n - wins, wins, np.ones(3)]) / (n + 1)[:, None]
        best = (masses @ rewards).max()
        index = n * [max(divergence(row, best), 0) for row in masses] + np.log(n)
        arm = agent.act(0)
        assert index[arm] == pytest.approx(index.min(), abs=1e-3)
        reward = float(rng.random() < (0.4, 0.5, 0.6)[arm])
        agent.observe(0, arm, reward, 0)
        n[arm], wins[arm] = n[arm] + 1, wins[arm] + reward
    assert n.min() > 3


@pytest.mark.parametrize("share", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_an_interval_of_ucrl3_lies_between_the_exact_one_and_hoeffdings(share):
    n, log = 200, np.log(1 / 0.01)
    low, high = (interval_end(share, end, log / n, 2 * log / n) for end in (0.0, 1.0))
    exact, margin = stats.binomtest(round(share * n), n).proportion_ci(0.98), np.sqrt(log / 2 / n)
    assert share - margin - 1e-6 <= low <= exact.low
    assert exact.high <= high <= share + margin + 1e-6
    assert share == 0.5 or high - low < 1.5 * margin


@pytest.mark.parametrize("steps", [300, 6000])
def test_ucrl3_takes_the_best_row_within_its_intervals(steps):
    """Every state follows every pair here, so there is no support to select."""
    agent = po.agent("ucrl3", objective=po.Horizon(HORIZON), scale=0.02, **TASK)
    rng, followed = np.random.default_rng(0), np.zeros((STATES, ACTIONS, STATES))
    for _ in range(steps):
        state, action, after = rng.integers(followed.shape)
        agent.observe(state, action, rng.random() * (1 + state) / 8, after)
        followed[state, action, after] += 1
    agent.act(0)
    assert followed.all()
    delta = 0.05 / (STATES * ACTIONS * (3 + 3 * STATES))

    def best_row(tallies, v):
        n = tallies.sum()
        peeled = 1.12 * np.log(np.log(1.12 * n) * np.log(1.12**2 * n) / np.log(1.12) ** 2 / delta)
        laplace = 2 * (1 + 1 / n) * np.log(np.sqrt(n + 1) / delta)
        logs = 0.02 * peeled / n, 0.02 * laplace / n
        bounds = [[interval_end(k / n, end, *logs) for end in (0.0, 1.0)] for k in tallies]
        return -optimize.linprog(-v, A_eq=np.ones((1, STATES)), b_eq=[1], bounds=bounds).fun

    rewards = agent.learner.rule.rewards
    expected = induction(lambda _, v: rewards + np.apply_along_axis(best_row, 2, followed, v))
    assert values_of(agent) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ucrl3", "kl-ucrl", "kl-ucrl:constants=published"])
def test_the_values_are_optimistic_and_close_in_with_the_data(name):
    model = po.random_mdp(STATES, ACTIONS, concentration=0.5, seed=0)
    truth = po.solve(po.MDP(model.transitions, model.mean_rewards / 2), po.Horizon(HORIZON))
    few, many = (values_of(taught(name, steps=n)[0])[0] - truth.values_at(0) for n in (600, 9600))
    assert (many > 0).all()
    assert (many < few / 2).all()


@pytest.mark.parametrize("name", ["q-learning", "optimistic-q"])
def test_q_learning_follows_its_update(name):
    agent = po.agent(name, objective=po.Horizon(HORIZON), **TASK)
    left, rng = HORIZON - np.arange(HORIZON + 1.0), np.random.default_rng(0)
    q = np.zeros((HORIZON + 1, STATES, ACTIONS)) + (name == "optimistic-q") * left[:, None, None]
    visits, stage = np.zeros(q.shape), 0
    for _ in range(500):
        at = stage, rng.integers(STATES), rng.integers(ACTIONS)
        reward, after, ends = rng.random(), rng.integers(STATES), rng.random() < 0.1
        agent.observe(*at[1:], reward, after, terminated=ends)
        visits[at] += 1
        target, rate = reward + (not ends) * min(q[stage + 1, after].max(), left[stage + 1]), 0.1
        if name == "optimistic-q":
            target += min(visits[at] ** -0.5 + left[stage] / visits[at], left[stage])
            rate = (HORIZON + 1) / (HORIZON + visits[at])
        q[at] += rate * (target - q[at])
        stage = 0 if ends else (stage + 1) % HORIZON
    assert greedy_part(agent.learner).rule.table.q == pytest.approx(q[:-1])


@pytest.mark.parametrize("name", [*PLANNERS, "optimistic-q"])
@pytest.mark.parametrize("objective", [po.Horizon(3), po.Discounted(0.75)], ids=str)
def test_a_cost_on_every_step_changes_no_action_where_nothing_ends(name, objective):
    def actions(low):
        agent = po.agent(name, objective=objective, **TASK | {"reward_range": (low, low + 1)})
        rng, taken = np.random.default_rng(0), []
        for step in range(150):
            taken.append(agent.act(step % STATES))
            agent.observe(step % STATES, taken[-1], low + rng.random(), rng.integers(STATES))
        return taken

    assert actions(0) == actions(-8)


def test_optimistic_q_stays_optimistic_when_it_finds_that_costs_can_end():
    agent = po.agent("optimistic-q", objective=po.Horizon(3), **TASK | {"reward_range": (-2, -1)})
    q = agent.learner.rule.table.q
    assert q[:, 1, 0].tolist() == [-3, -2, -1]
    agent.observe(0, 0, -1.0, 1, terminated=True)
    assert q[:, 1, 0].tolist() == [-1, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("ucbvi", po.UntilTerminal()),
        ("rlsvi", po.UntilTerminal()),
        ("imed-rl", po.Horizon(6)),
        ("imed-rl", po.UntilTerminal()),
    ],
)
def test_it_explores_where_ending_matters_more_than_the_rewards_differ(name, objective):
    """Each step costs about 100, and the actions differ in their chance of ending the episode."""
    transitions = np.array([[[0.9, 0.1], [0.7, 0.3], [0.6, 0.4]], [[0, 1]] * 3])
    model = po.MDP(transitions, [[-99, -99.5, -100], [0] * 3], terminal=[1])
    result = po.compare(model, [name, "random"], objective, steps=20_000, runs=20, jobs=1)
    assert result.regret[name].mean() < result.regret["random"].mean() / 10


def corridor():
    """Each step costs. One action gets on towards the exit, one waits, and one is not allowed."""
    transitions = np.zeros((4, 3, 4))
    for state in range(3):
        transitions[state, 0, state] = transitions[state, 2, 3] = 1
        transitions[state, 1, state : state + 2] = 0.2, 0.8
    transitions[3, :, 3] = 1
    allowed = np.tile([True, True, False], (4, 1))
    rewards = np.tile([-0.9, -0.6, 0.0], (4, 1))
    return po.MDP(transitions, rewards, terminal=[3], allowed=allowed, reward_range=(-1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_each_learns_under_every_objective(name):
    dense = po.random_mdp(3, 2, seed=3)
    for model, objective in [
        (dense, po.Horizon(4, discount=0.9)),
        (dense, po.Discounted(0.5)),
        (dense, po.AverageReward()),
        (corridor(), po.UntilTerminal()),
    ]:
        is_free = name in ("q-learning", "optimistic-q")
        agents = {"it": po.recipe(name, **{"discount": 0.8} if is_free else {}), "random": "random"}
        result = po.compare(model, agents, objective, steps=20_000, runs=2, jobs=1, checkpoints=2)
        late = {key: np.diff(curve).mean() for key, curve in result.regret_curves.items()}
        assert late["it"] < late["random"] / 3, objective


@pytest.mark.parametrize("name", [*PLANNERS, "optimistic-q"])
@pytest.mark.parametrize("objective", [po.Horizon(3), po.AverageReward()], ids=str)
def test_the_units_of_reward_change_no_action(name, objective):
    def actions(unit):
        agent = po.agent(name, objective=objective, **TASK | {"reward_range": (0, unit)})
        rng, taken = np.random.default_rng(0), []
        for step in range(150):
            taken.append(agent.act(step % STATES))
            agent.observe(step % STATES, taken[-1], unit * rng.random(), rng.integers(STATES))
        return taken

    assert actions(1) == actions(1024)


@pytest.mark.slow
def test_the_oracle_has_no_regret_and_random_has_that_of_the_uniform_policy():
    river, objective = po.riverswim(), po.Horizon(20)
    regret = po.compare(river, ["oracle", "random"], objective, steps=2000, runs=50).regret
    loss = po.solve(river, objective).value - po.evaluate(river, [[0.5, 0.5]] * 6, objective).value
    assert (regret["oracle"] == 0).all()
    assert regret["random"].mean() == pytest.approx(100 * loss, rel=0.02)
    assert not po.compare(corridor(), "oracle", po.UntilTerminal(), runs=1).regret["oracle"].any()


def test_the_oracle_is_stepped_and_resumed_with_a_model(tmp_path):
    task = {"states": 6, "actions": 2, "objective": po.AverageReward()}
    with pytest.raises(po.InputError, match="true model"):
        po.agent("oracle", **task)
    with pytest.raises(po.InputError, match=r"has \(4, 2\)"):
        po.agent("oracle", model=po.riverswim(4), **task)
    po.agent("oracle", model=po.riverswim(), **task).save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz", model=po.riverswim())
    assert resumed.probabilities(0) == {0: 0, 1: 1}


def test_random_is_uniform_over_the_allowed_actions():
    agent = po.agent("random", states=1, actions=4, allowed=[[0, 1, 1, 1]], objective=po.Horizon(1))
    assert list(agent.probabilities(0).values()) == pytest.approx([0, *[1 / 3] * 3], abs=0.04)


@pytest.mark.parametrize(
    "text",
    [
        "ucbvi:constants=tight",
        "rlsvi:scale=0",
        "ucrl3:delta=1",
        "opsrl:samples=0",
        "bayes-ucbvi:quantile=2",
        "bayes-ucbvi:quantile=0.9,constants=published",
        "opsrl:samples=4,constants=published",
        "opsrl:delta=0",
        "ucbvi:schedule=0",
        "ucbvi:schedule=2.5",
        "ucbvi:schedule=true",
        "q-learning:step_size=2",
        "q-learning:initial=high",
        "optimistic-q:discount=1",
        "psrl:exact=no",
    ],
)
def test_a_faulty_option_is_named(text):
    with pytest.raises(po.InputError, match=text.partition(":")[2].partition("=")[0]):
        po.recipe(text)


@pytest.mark.parametrize("name", ["ucbvi", "oracle"])
def test_continuous_states_are_refused(name):
    with pytest.raises(po.InputError, match="needs finite states"):
        po.agent(name, states=po.Variables(["x"]), actions=2, objective=po.Horizon(2))


@pytest.mark.parametrize("name", ["random", "random:exploration=0.5"])
def test_random_acts_in_continuous_states_and_resumes(name, tmp_path):
    agent = po.agent(name, states=po.Variables(["x"]), actions=3, objective=po.Horizon(2), rng=0)
    states = np.zeros((3000, 1))
    actions = agent.act(states)
    np.testing.assert_allclose(np.bincount(actions) / 3000, 1 / 3, atol=0.04)
    agent.observe(states, actions, np.ones(3000), states)
    assert agent.probabilities([0.0]) == pytest.approx(dict.fromkeys(range(3), 1 / 3))
    agent.save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz")
    np.testing.assert_array_equal(resumed.act(states), agent.act(states))
