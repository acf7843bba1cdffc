"""What a game shares with an MDP: `from_function`, and the methods of a solution."""

import numpy as np
import pytest

import posterity as po

SIDES = ["tails", "heads"]


def pennies():
    def outcomes(state, coins):
        win = 1 if coins[0] == coins[1] else -1
        yield 1.0, "over", (win, -win), True

    return po.Game.from_function("toss", {"even": SIDES, "odd": SIDES}, outcomes)


def uneven(seed):
    """A game whose players have 2 and 3 actions, and mixed policies for it."""
    rng = np.random.default_rng(seed)
    game = po.Game(rng.dirichlet(np.ones(4), (4, 2, 3)), rng.random((2, 4, 2, 3)))
    return game, [rng.dirichlet(np.ones(count), 4) for count in (2, 3)]


def test_a_function_gives_the_game_that_arrays_give():
    game, _ = uneven(0)

    def outcomes(state, joint):
        for after, chance in enumerate(game.transitions[state, *joint]):
            for noise in (-1, 1):
                yield chance / 2, after, game.rewards[:, state, *joint] + noise

    built = po.Game.from_function(0, [lambda _: [1, 0], 3], outcomes, objective=po.Horizon(2))
    np.testing.assert_allclose(built.rewards, game.rewards)
    np.testing.assert_allclose(built.matrix.toarray(), game.matrix)
    assert built.objective == po.Horizon(2)


def test_actions_may_depend_on_the_state():
    """Nim, taking 1 or 2: the player to move loses only if the pile is a multiple of 3."""

    def moves(player):
        return lambda state: [n for n in (1, 2) if n <= state[0]] if state[1] == player else [0]

    def outcomes(state, taken):
        left = state[0] - sum(taken)
        win = (left == 0) * (1 - 2 * state[1])
        yield 1, (left, 1 - state[1]), (win, -win)

    nim = po.Game.from_function((5, 0), [moves(0), moves(1)], outcomes)
    equilibrium = po.solve(nim, po.Discounted(0.9))
    assert equilibrium.value == pytest.approx([0.81, -0.81])
    assert equilibrium.action((5, 0)) == (2, 0)
    assert equilibrium.action((0, 1)) is None
    assert equilibrium.stationary()[nim.states.find((0, 1))] == pytest.approx(1)
    assert equilibrium.simulate().reward_1.tolist() == [0, 0, -1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: po.Game(np.ones((1, 1, 1, 1)), np.ones((2, 1, 1, 1)), costs=True), "negative"),
        (lambda: po.Game.from_function(0, [2, 2], print, costs=True), "negative reward"),
        (lambda: po.Game.from_function(0, print, print), "each player"),
        (lambda: po.Game.from_function(0, [2, 2], lambda s, a: [(1, 0, 5)]), "a reward each"),
        (
            lambda: po.Game.from_function(0, [2, 2], lambda s, a: [(1, 0, a)] * (a != (1, 1))),
            "every combination",
        ),
        (lambda: po.solve(pennies(), po.Horizon(1)).action("toss"), "'even' mixes"),
        (lambda: po.solve(pennies(), po.Horizon(1)).plot(), "to_frame"),
        (lambda: po.solve(pennies(), po.Horizon(1)).stationary(), "no long run"),
        (lambda: po.solve(pennies(), po.Horizon(1)).simulate(2), "steps"),
    ],
)
def test_refusals_give_the_reason(call, message):
    with pytest.raises(po.InputError, match=message):
        call()


def test_the_stationary_distribution_is_the_limit_of_the_chain():
    game, policies = uneven(1)
    chain = np.einsum("sa,sb,sabt->st", *policies, game.transitions)
    found = po.evaluate(game, policies, po.Discounted(0.9)).stationary()
    np.testing.assert_allclose(found, np.linalg.matrix_power(chain, 200)[0])


def test_simulation_follows_policies_that_change_by_step():
    game, first = uneven(2)
    policies = [np.array(own) for own in zip(first, uneven(3)[1], strict=True)]
    profile = po.evaluate(game, policies, po.Horizon(2))
    log = profile.simulate(paths=20_000)
    totals = log.groupby("subject")[["reward_0", "reward_1"]].sum()
    assert (abs(totals.mean() - profile.value) < 4 * totals.sem()).all()
    later = log[(log.time == 1) & (log.state == 0)].action_1
    np.testing.assert_allclose(np.bincount(later) / len(later), policies[1][1, 0], atol=0.04)


def test_a_simulated_log_is_for_fit_game():
    log = po.solve(pennies(), po.Horizon(1)).simulate(paths=200)
    assert set(log.action_odd) == set(SIDES)
    assert (log.reward_even > 0).equals(log.action_even == log.action_odd)
    assert po.fit_game(log, po.Horizon(1), draws=5).rows["used"] == 200
    with pytest.raises(po.InputError, match=r"players even, odd.*fit_game"):
        po.fit(log, po.Horizon(1))


def test_a_study_refuses_actions_by_player(tmp_path):
    with pytest.raises(po.InputError, match="no actions by player"):
        po.Study.create(tmp_path / "s.study", context=[], actions={"even": SIDES, "odd": SIDES})
