"""The default agent, against its model written out in NumPy and against known optima."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import posterity as po
from posterity.agents.agent import Agent
from posterity.agents.hierarchical_ucb import CREDIT
from posterity.agents.hierarchy import EFFECT, NOISE, PRIOR_VISITS, SPREAD, sweep
from posterity.agents.registry import from_format_1
from posterity.io.archive import read_archive, write_archive
from posterity.mdp.trajectories import Trajectories

EACH_OBJECTIVE = ["clinic", "inventory", "repair", "marsh"]


def fed(steps, states, actions, objective):
    task = {"objective": objective, "reward_range": (0, 1)}
    agent = po.agent(states=states, actions=actions, pooling=4, **task)
    for step in zip(*steps, strict=True):
        agent.observe(*step)
    agent.act(0)
    return agent


def random_steps(seed, count, states, actions):
    """Rewards depend on the next state, so they covary with its value."""
    rng = np.random.default_rng(seed)
    before, chosen, after = rng.integers((states, actions, states), size=(count, 3)).T
    return before, chosen, 0.1 * before + 0.1 * after + 0.2 * rng.random(count), after


@pytest.mark.parametrize("seed", range(5))
def test_a_sweep_follows_the_formula(seed):
    states, actions, rewards, after = steps = random_steps(seed, 200, 5, 3)
    agent = fed([column[:-1] for column in steps], 5, 3, po.Discounted(0.9))
    model = agent.learner.posterior.model
    last_k = model.actions[0, PRIOR_VISITS].copy()
    agent.observe(*(column[-1] for column in steps))
    agent.learner.rule.plan(agent.learner.posterior, agent.rng)
    values, (_, spread, effect, _) = model.values[0].copy(), model.actions[0].copy()
    sweep(model, 0, 0.9, 1.0, 1.0, np.zeros(6, np.int32))

    def by_pair(statistic, samples):
        rows = [[samples[(states == s) & (actions == a)] for a in range(3)] for s in range(5)]
        return np.array([list(map(statistic, row)) for row in rows])

    later, n = 0.9 * values[after], by_pair(len, rewards)
    means, squares = by_pair(np.mean, rewards + later), n * by_pair(np.var, rewards + later)
    pooled = squares.sum() / (n - 1).sum()
    noise = ((squares / (n + 3)).sum(0) + 4 * pooled) / (((n - 1) / (n + 3)).sum(0) + 4)
    spread = np.maximum(spread, noise.max() * (64 / 19) ** 1.5)
    k = (n * by_pair(np.var, later) / (n + 3)).sum() / (squares / (n + 3)).sum() * noise / spread
    prior = np.average(means - effect, 1, n / (n + k) / spread, keepdims=True) + effect
    own = by_pair(np.var, rewards)
    sd = np.sqrt(np.maximum(own, (n * own + 4 * (n * own).sum() / (n - 1).sum()) / (n + 4)))
    fair_share = sd * n.sum(1, keepdims=True) / sd.sum(1, keepdims=True)
    passed_over, b = np.log1p((2 * fair_share + 0.1 * 200 / 15) / n), n / (n + k)
    z, wait = 0.022 * np.log(202) * passed_over, np.sqrt(200 / n)
    outcomes = by_pair(lambda seen: len(set(seen)), after)
    surprises = (outcomes - 1).sum(0)
    usual = 0.25 + surprises.mean()
    w = 0.14 * ((90 / 25 / outcomes) ** 2 + wait / 15) * (0.25 + surprises) / usual
    observed, expected = (
        (part / (n + 3)).sum(1, keepdims=True) + 4 * noise.mean()
        for part in (squares, (n - 1) * noise)
    )
    variance = (squares + 4 * noise * observed / expected) / (n + 4)
    bounds = b * means + (1 - b) * prior + z * (2 + b) / 3 * np.sqrt(variance / (n + k))
    paid, next_value = by_pair(np.mean, rewards), by_pair(np.mean, later)
    near = np.maximum(by_pair(np.max, later).max(1), 0.9 * values[:5])[:, None]
    for gain, imagined in [
        (1 - paid, w + (5 + wait / 4) * sd**2 / (1 + last_k)),
        (0.9 * values[:5].max() - next_value, 0.2 * w),
        (b * (near - next_value), 0.18 * passed_over * outcomes * surprises / usual),
    ]:
        bounds += gain * imagined / (n + last_k + imagined)
    bounds += (0.5 - paid).clip(0) * 12 * sd**2 / (n + 12 * sd**2) * n / (n + last_k)
    assert_allclose(model.actions[0, NOISE], noise)
    assert_allclose(model.actions[0, PRIOR_VISITS], k)
    assert_allclose(model.values[0, :5], np.minimum(bounds.max(1), 1 + 0.9 * values.max()))


def test_the_hierarchy_recovers_a_known_model():
    rng, effects, spreads = np.random.default_rng(0), [-0.04, 0, 0, 0.04], [0.02, 0.02, 0.02, 0.1]
    size, visits = 400, 60
    wins = rng.uniform(0.4, 0.6, (size, 1)) + rng.normal(effects, spreads, (size, 4))
    states, actions = np.divmod(np.arange(4 * size).repeat(visits), 4)
    after = size + (rng.random(len(states)) < wins[states, actions])
    task = po.agent(states=size + 2, actions=4, objective=po.Horizon(2), reward_range=(0, 1)).task
    ends = np.zeros(len(states), bool)
    steps = Trajectories(task.space, states, actions, np.zeros(len(states)), after, ends)
    agent = Agent(po.recipe(), task, 0, steps)
    agent.act(0)
    model = agent.learner.posterior.model
    model.values[1] = np.arange(size + 3) == size + 1
    for _ in range(100):
        sweep(model, 0, 1.0, 1.0, 1.0, np.zeros(size + 3, np.int32))
    fitted = model.actions[0]
    assert_allclose(fitted[NOISE], 0.24, atol=0.01)
    assert_allclose(fitted[EFFECT] - fitted[EFFECT].mean(), effects, atol=0.012)
    assert np.sqrt(fitted[SPREAD, 3]) == pytest.approx(0.1, abs=0.015)
    assert (np.sqrt(fitted[SPREAD, :3]) < 0.05).all()


@pytest.mark.parametrize("objective", [*map(po.Discounted, (0.99, 0.999)), po.UntilTerminal()])
def test_it_leaves_a_safe_loop_that_pays_nothing(objective):
    """It can stay in FrozenLake's top row for ever. The best policy wins about 85 times here."""
    result = po.compare("FrozenLake-v1", "default", objective, steps=5000, runs=10, seed=1)
    assert result.reward["default"].min() > 30


def test_actions_that_are_alike_at_the_last_stage_are_told_apart_before_it():
    moves = np.array([[[0.9, 0.1], [0.1, 0.9]]] * 2)
    mdp = po.MDP(moves, [[0, 0], [1, 1]], objective=po.Horizon(2))
    assert po.compare(mdp, "default", steps=5000, runs=5).regret["default"].max() < 30


@pytest.mark.slow
def test_no_run_sticks_where_the_best_arm_is_the_noisiest():
    bandit = po.environment("bandit", means=[0.5] * 9 + [0.7], sd=[0.01] * 9 + [2])
    agents, options = ["default", "pooled-ucb"], {"steps": 30_000, "runs": 100}
    regret = po.compare(bandit, agents, reward_range=(0, 1), **options).regret
    assert regret["default"].mean() < regret["pooled-ucb"].mean() / 4
    assert regret["default"].max() < 0.2 * 30_000 / 2


@pytest.mark.parametrize("states", [3, 5, 8])
def test_one_random_reward_among_sure_ones_is_found(states):
    result = po.compare(f"lottery:states={states}", "default", steps=10_000, runs=100, seed=3)
    assert result.regret["default"].mean() < 100  # giving up costs 0.13 a step


def test_a_move_that_first_fails_is_tried_again_where_all_else_is_sure():
    moves = np.zeros((7, 2, 7))
    moves[:, 0], moves[:, 1] = np.eye(7), np.eye(7)[[1, 2, 3, 4, 5, 6, 6]]
    moves[0, 0, [0, 6]] = 0.6, 0.4  # waiting at the start ends the trip in 2.5 steps, not 6
    trip = po.MDP(moves, np.tile([-1, -1.2], (7, 1)), terminal=[6], objective=po.UntilTerminal())
    result = po.compare(trip, "default", steps=10_000, runs=100, seed=3)
    assert result.regret["default"].max() < 1000


def test_bad_luck_on_the_chain_is_soon_made_good():
    assert po.compare("chain", "default", runs=200, seed=3).regret["default"].max() < 1500


@pytest.mark.slow
def test_a_prize_behind_slips_and_noise_is_found():
    sea = "deepsea:size=10,stochastic=true"
    assert po.compare(sea, "default", steps=30_000, runs=20).regret["default"].max() < 300


@pytest.mark.parametrize("name", EACH_OBJECTIVE)
def test_it_learns_under_each_objective_and_does_the_same_by_hand(name):
    curves = po.compare(name, ["default"], steps=50_000, runs=10, checkpoints=50).regret_curves
    regret = curves["default"].mean(axis=0)
    assert regret[-1] - regret[-2] < regret[0] / 5
    both = po.compare(name, {"compiled": "default", "by hand": po.agent}, steps=1500, runs=2)
    assert_array_equal(*both.regret_curves.values())


@pytest.mark.parametrize("name", [*EACH_OBJECTIVE, "rooms", "lake", "deepsea"])
@pytest.mark.parametrize("scale", [1e-6, 1000])
def test_rescaling_rewards_and_range_changes_no_decision(name, scale):
    mdp = po.environment(name)
    noise = None if mdp.reward_noise is None else scale * mdp.reward_noise
    known = {"terminal": mdp.terminal, "allowed": mdp.allowed, "reward_noise": noise}
    scaled = po.MDP(mdp.transitions, scale * mdp.rewards, mdp.start, **known)
    run = partial(po.compare, agents="default", objective=mdp.objective, steps=3000, runs=3)
    assert_allclose(run(scaled).regret["default"], scale * run(mdp).regret["default"])


@pytest.mark.parametrize("objective", [po.Discounted(0.9), po.UntilTerminal()], ids=str)
@pytest.mark.parametrize(("rewards", "best"), [((-0.5, -1), "end"), ((0.5, 1), "stay")])
def test_an_ending_is_learned_and_is_worth_nothing_more(objective, rewards, best):
    task = {"objective": objective, "reward_range": (-1, 1)}
    agent = po.agent(states=2, actions=["stay", "end"], **task)
    for _ in range(500):
        agent.observe(0, "stay", rewards[0], 0)
        agent.observe(0, "end", rewards[1], 1, terminated=True)
    assert agent.act(0) == best


@pytest.mark.parametrize("objective", [po.Horizon(20), po.AverageReward()], ids=str)
def test_it_keeps_knocking_at_the_door(objective):
    result = po.compare("door", ["default", "default:frontier=0"], objective, runs=50)
    assert result.regret["default"].mean() < result.regret["default:frontier=0"].mean() / 5


@pytest.mark.parametrize(("name", "final"), [("default", 1), ("default:doubt=0", 0)])
def test_doubt_finds_a_better_reward_that_first_pays_nothing(name, final):
    agent = po.agent(name, states=1, actions=2, objective=po.Horizon(1), reward_range=(0, 1))
    coin = iter([0] * 4 + [1] * 1000)
    for _ in range(1000):
        action = agent.act(0)
        agent.observe(0, action, next(coin) if action else 0.2, 0)
    assert agent.act(0) == final


def test_rewards_above_the_stated_range_are_still_told_apart():
    bandit = po.MDP(np.ones((1, 3, 1)), [[2, 4, 3]])
    result = po.compare(bandit, "default", po.Horizon(1), reward_range=(0, 1), runs=1)
    assert result.reward["default"][0] > 3.9 * result.steps


def test_its_probabilities_are_its_actions_and_asking_changes_nothing():
    task = {"states": 4, "actions": 3, "objective": po.AverageReward(), "reward_range": (0, 1)}
    asked, unasked, rng = po.agent(**task), po.agent(**task), np.random.default_rng(0)
    for state, after in rng.integers(4, size=(200, 2)):
        action, reward = unasked.act(state), rng.random()
        assert asked.probabilities(state, draws=20)[action] == 1
        assert asked.act(state) == action
        for agent in (asked, unasked):
            agent.observe(state, action, reward, after)


@pytest.mark.parametrize("objective", [po.Horizon(6), po.Discounted(0.9)], ids=str)
def test_it_resumes_exactly_while_counts_grow_and_sweeps_are_rationed(objective, tmp_path):
    steps = list(zip(*random_steps(0, 3000, 20, 3), strict=True))
    whole = po.agent(states=20, actions=3, objective=objective, reward_range=(0, 1))
    room = len(whole.learner.posterior.counts.entries)
    for step in steps[:200]:
        whole.act(step[0])
        whole.observe(*step)
    whole.learner.posterior.status[CREDIT] = -5e6
    whole.save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz")
    for step in steps[200:]:
        assert resumed.act(step[0]) == whole.act(step[0])
        for agent in (whole, resumed):
            agent.observe(*step)
    assert len(whole.learner.posterior.counts.entries) > room
    assert_array_equal(*(agent.learner.posterior.model.values for agent in (whole, resumed)))


def test_a_log_teaches_what_its_steps_would():
    steps = random_steps(1, 300, 5, 3)
    stepped = fed(steps, 5, 3, po.Horizon(4))
    log = Trajectories(stepped.task.space, *steps, np.zeros(300, bool))
    started = Agent(stepped.spec, stepped.task, 0, log)
    started.act(0)
    assert_allclose(*(agent.learner.posterior.model.values for agent in (stepped, started)))


def test_bad_constants_are_refused():
    with pytest.raises(po.InputError, match="width must be from 0"):
        po.recipe("default:width=-1")
    with pytest.raises(po.InputError, match="It has: exploration, schedule, width, neglect"):
        po.recipe("default:doubted_pairs=3")


@pytest.mark.parametrize(("part", "value"), [("values", np.nan), ("status", 99), ("actions", 0)])
def test_a_damaged_plan_is_refused(part, value, tmp_path):
    path, key = tmp_path / "agent.npz", f"posterior.{part}"
    fed(random_steps(0, 50, 3, 2), 3, 2, po.Discounted(0.9)).save(path)
    version, document, arrays = read_archive(path, "agent", 99)
    write_archive(path, "agent", version, document, arrays | {key: 0 * arrays[key] + value})
    with pytest.raises(po.InputError, match="not fit"):
        po.load_agent(path)


def test_the_default_of_the_first_stored_runs_stays_as_it_was():
    earlier = from_format_1(po.recipe("default:width=0.3"))
    assert (earlier.name, earlier.options) == ("pooled-ucb", {"width": 0.3})
