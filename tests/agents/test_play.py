from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv, make
from pettingzoo.test import parallel_api_test

import posterity as po


@pytest.mark.slow
@pytest.mark.parametrize("draws", ["shared", "separate"])
@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_self_play_approaches_an_equilibrium(kind, draws):
    game = po.random_game(3, 2, kind=kind)
    run = po.play(game, "tsde:exploration=0.3", steps=4000, draws=draws)
    uniform = po.evaluate(game, np.full((2, 3, 2), 0.5))
    assert run.exploitability[-1].max() < uniform.exploitability / 4
    assert po.evaluate(game, run.policies).exploitability == pytest.approx(
        run.exploitability[-1].max()
    )


def test_only_separate_draws_miscoordinate():
    game = po.coordination()
    prior = po.Dirichlet(possible=game.transitions > 0)
    agent = po.recipe("epsilon-ts", exploration=0, rewards="known", prior=prior)
    shares = {}
    for draws in ("shared", "separate"):
        log = po.play(game, agent, steps=400, draws=draws).to_frame().query("state == 'hunt'")
        shares[draws] = (log.action_0 != log.action_1).mean()
    assert shares["shared"] == 0
    assert shares["separate"] > 0.05


def test_a_learner_exploits_a_fixed_opponent_or_plays_safe():
    pennies = np.array([[[1, -1], [-1, 1]]])
    game = po.Game(np.ones((1, 2, 2, 1)), [pennies, -pennies], objective=po.Discounted(0.5))
    options = {"opponents": {1: [[0.8, 0.2]]}, "steps": 300}
    greedy = po.play(game, "epsilon-ts:rewards=known", **options)
    safe = po.play(game, "epsilon-ts:rewards=known", exploit=False, **options)
    assert greedy.policies[0].tolist() == [[1, 0]]
    assert safe.policies[0] == pytest.approx(np.full((1, 2), 0.5))
    assert np.mean(greedy.actions[:, 1]) == pytest.approx(0.2, abs=0.07)


def test_two_learners_and_an_opponent_over_a_horizon():
    game = po.random_game(2, 2, players=3)
    agent = "psrl:rewards=known,exploration=0.3"
    options = {"steps": 600, "opponents": {1: [0, 1]}, "seed": 3}
    run = po.play(game, agent, po.Horizon(3), **options)
    assert run.policies[0].shape == (3, 2, 2)
    assert run.to_frame().episode.max() == 199
    assert run.exploitability[-1, [0, 2]].max() < 0.2
    assert run.to_frame().equals(po.play(game, agent, po.Horizon(3), **options).to_frame())


class Stubborn:
    """It takes its last action, and keeps what it is told."""

    def __init__(self, actions, heard):
        self.action, self.heard = actions - 1, heard

    def act(self, state):
        return self.action

    def observe(self, state, action, reward, next_state, terminated, truncated):
        self.heard.append((state, action, reward, next_state))


def test_each_player_has_an_agent_of_their_own():
    rng, heard = np.random.default_rng(0), []
    game = po.Game(rng.dirichlet([1, 1], (2, 2, 3, 2)), rng.random((3, 2, 2, 3, 2)))
    agents = ["ds-psrl", partial(Stubborn, heard=heard), [[0.25, 0.75]] * 2]
    run = po.play(game, agents, po.Discounted(0.5), steps=400)
    steps = run.trajectories
    assert run.agents == ["ds-psrl", "Stubborn", "fixed strategy"]
    assert heard == list(
        zip(steps.states, [2] * 400, run.rewards[:, 1], steps.next_states, strict=True)
    )
    assert run.actions[:, 2].mean() == pytest.approx(0.75, abs=0.07)
    assert run.total_rewards[-1] == pytest.approx(run.rewards.sum(axis=0))
    profile = po.evaluate(game, [run.policies[0], [2, 2], agents[2]], po.Discounted(0.5))
    assert run.exploitability[-1] == pytest.approx(profile.temptations.max(axis=1))
    assert run.exploitability_from_start[-1] == pytest.approx(profile.temptations @ game.start)


@pytest.mark.parametrize("objective", [po.Discounted(0.5), po.Horizon(3)])
@pytest.mark.parametrize("agent", ["psrl:independent=true,schedule=quarter", "pooled-ucb"])
def test_an_independent_learner_finds_the_best_response(agent, objective):
    game, other = po.random_game(3, 3, seed=1), [0, 2, 1]
    run = po.play(game, {1: agent, 0: other}, objective, steps=2000)
    at_random = po.evaluate(game, [other, np.full((3, 3), 1 / 3)], objective)
    assert run.exploitability_from_start[-1, 1] < at_random.temptations[1] @ game.start / 5
    assert run.posterior.visits.sum() == 2000


def test_a_list_of_one_agent_is_that_agent():
    game, other = po.random_game(2, 2), [[0.3, 0.7]] * 2

    def log(agent, **options):
        return po.play(game, agent, steps=40, **options).to_frame()

    assert log(["psrl", "psrl"]).equals(log("psrl"))
    assert log(["psrl", other]).equals(log("psrl", opponents={1: other}))


def test_a_fixed_strategy_may_change_with_the_step():
    plan = [[0, 0], [1, 1], [1, 1]]
    run = po.play(po.random_game(2, 2), [plan, "psrl"], po.Horizon(3), steps=9)
    assert run.actions[:, 0].tolist() == [0, 1, 1] * 3


def test_independent_learners_in_pettingzoo():
    run = po.play(Doors(), "psrl:independent=true", po.Discounted(0.5), reward_range=(0, 1))
    assert run.rewards[-100:].mean() > 0.6


def test_the_posterior_keeps_the_games_start():
    hunt = po.coordination()
    game = po.Game(hunt.transitions, hunt.rewards, start=1, objective=po.Horizon(1))
    posterior = po.play(game, "psrl:rewards=known", steps=5).posterior
    assert po.infer_game(posterior, game.objective, draws=3).value.mean.tolist() == [1, 1]


def test_pettingzoo_rock_paper_scissors():
    run = po.play(
        make("parallel", "classic/rps-v2"),
        "tsde:exploration=0.05",
        po.Discounted(0.5),
        steps=1500,
        opponents={"player_1": [0] * 16},
        kind="zero-sum",
        reward_range=(-1, 1),
    )
    assert run.rewards[-300:, 0].mean() > 0.85
    assert run.exploitability is None


class Doors(ParallelEnv):
    """Both must pick door 2, which ends the episode. Otherwise they may try again."""

    metadata = {"name": "doors"}  # noqa: RUF012
    possible_agents = ("a", "b")
    _seen, _doors = spaces.Discrete(1), spaces.Discrete(2, start=1)

    def __init__(self, leavers=possible_agents):
        self.leavers = leavers

    def observation_space(self, agent):
        return self._seen

    def action_space(self, agent):
        return self._doors

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._each(0), self._each({})

    def step(self, actions):
        won = all(door == 2 for door in actions.values())
        ended = {agent: won and agent in self.leavers for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return self._each(0), self._each(float(won)), ended, self._each(False), self._each({})

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def test_pettingzoo_endings_are_learned():
    parallel_api_test(Doors(), num_cycles=20)
    options = {"steps": 600, "reward_range": (0, 1), "observer": "a", "kind": "cooperative"}
    run = po.play(Doors(), "tsde:exploration=0.2", po.Discounted(0.5), **options)
    assert po.solve(run.posterior.mean(), po.Discounted(0.5)).value == pytest.approx(
        [1, 1], abs=0.02
    )
    assert run.rewards[-100:].mean() > 0.6


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Doors(leavers=["a"]), {"reward_range": (0, 1)}, "keep each one until"),
        (Doors(), {}, "Give reward_range"),
        (make("aec", "classic/rps-v2"), {}, "parallel environment"),
        (po.coordination(), {"agent": ["psrl"]}, "for each of the players"),
        (po.coordination(), {"agent": ["psrl", [0, 5]]}, "Player 1: The policy"),
        (po.coordination(), {"agent": "psrl:independent=true,rewards=known"}, "Player 0: "),
        (po.coordination(), {"draws": "own"}, "shared, separate"),
        (po.coordination(), {"opponents": {2: [0, 0]}}, "Unknown player 2"),
    ],
)
def test_bad_input(env, options, message):
    with pytest.raises(po.InputError, match=message):
        po.play(env, objective=po.Discounted(0.5), **options)


def test_a_built_in_by_name_with_progress(capsys):
    assert po.play("coordination:left=0.2", steps=5, progress=True).rewards.shape == (5, 2)
    assert "Playing" in capsys.readouterr().err
    with pytest.raises(po.InputError, match="soccer"):
        po.play("socer")


PENNIES = {"states": 1, "actions": {"even": ["h", "t"], "odd": ["h", "t"]}, "reward_range": (-1, 1)}


def pennies_agent(name, steps, **options):
    """Even wins if the coins match, and twice as much on heads."""
    agent = po.agent(name, objective=po.Horizon(1), rng=0, **PENNIES, **options)
    for _ in range(steps):
        action = agent.act(0)
        won = {("h", "h"): 1, ("t", "t"): 0.5}.get(action, -0.5)
        agent.observe(0, action, [won, -won], 0)
    return agent


def test_a_hand_stepped_agent_learns_a_games_equilibrium():
    agent = pennies_agent("ds-psrl", 600, exploration=0.2)
    heads = 0.8 * 0.4 + 0.2 * 0.5  # each is indifferent when the other shows heads 2 times in 5
    expected = {("h", "h"): heads**2, ("t", "t"): (1 - heads) ** 2}
    found = agent.probabilities(0)
    assert sum(found.values()) == pytest.approx(1)
    assert {joint: found[joint] for joint in expected} == pytest.approx(expected, abs=0.06)
    assert po.infer(agent.posterior, draws=50).value.mean == pytest.approx([0.1, -0.1], abs=0.03)


def test_asking_a_games_agent_for_probabilities_changes_nothing():
    asked, left = pennies_agent("epsilon-ts", 20), pennies_agent("epsilon-ts", 20)
    assert sum(asked.probabilities(0, draws=5).values()) == pytest.approx(1)
    assert [asked.act(0) for _ in range(20)] == [left.act(0) for _ in range(20)]


def test_a_games_agent_is_saved_with_all_that_it_saw(tmp_path):
    agent = pennies_agent("psrl", 30)
    agent.save(tmp_path / "agent.npz")
    resumed = po.load_agent(tmp_path / "agent.npz")
    assert resumed.posterior.visits.sum() == 30
    np.testing.assert_allclose(resumed.posterior.mean().rewards, agent.posterior.mean().rewards)
    assert resumed.act(0) in resumed.task.space.actions


def test_a_games_step_needs_a_reward_for_each_player():
    agent = pennies_agent("psrl", 0)
    with pytest.raises(po.InputError, match="each of the players"):
        agent.observe(0, ("h", "h"), 1.0, 0)
    assert agent.posterior.transitions == 0
