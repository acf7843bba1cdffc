import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse

import posterity as po
from posterity.solvers.games import annealing, equilibria, logit
from posterity.solvers.games.profile import is_plainly_nash

KNOWN = json.loads(Path(__file__).with_name("known_games.json").read_text())
quick = settings(max_examples=40, deadline=None, derandomize=True)
known = pytest.mark.parametrize("case", KNOWN, ids=lambda case: case["name"])


def values_of(game, policies, discount):
    """By one linear solve, with nothing of the package's."""
    moves, rewards = game.transitions, np.moveaxis(game.rewards, 0, -1)
    for policy in policies:
        moves, rewards = (np.einsum("sa,sa...->s...", policy, x) for x in (moves, rewards))
    return np.linalg.solve(np.eye(len(moves)) - discount * moves, rewards).T


def pure_policies(game, player):
    count = len(game.actions[player])
    return np.eye(count)[list(itertools.product(range(count), repeat=len(game.states)))]


def brute_exploitability(game, policies, discount):
    values = values_of(game, policies, discount)
    return max(
        (values_of(game, [*policies[:k], pure, *policies[k + 1 :]], discount) - values)[k].max()
        for k in range(len(policies))
        for pure in pure_policies(game, k)
    )


def tied_game(seed, states, counts, zero_sum=False):
    """Small whole rewards and sure moves, so that ties are everywhere."""
    rng = np.random.default_rng(seed)
    rewards = rng.integers(3, size=(len(counts), states, *counts))
    if zero_sum:
        rewards[1] = -rewards[0]
    return po.Game(np.eye(states)[rng.integers(states, size=(states, *counts))], rewards)


@known
def test_known_games(case):
    game = po.Game(case["transitions"], case["rewards"])
    found = po.solve(game, po.Discounted(case["discount"]))
    assert game.kind == case["kind"]
    assert min(np.abs(found.values - e["values"]).max() for e in case["equilibria"]) < 1e-11
    assert brute_exploitability(game, found.policies, case["discount"]) < 1e-11


@known
def test_each_known_equilibrium_is_recognised_and_followed(case):
    game, objective = po.Game(case["transitions"], case["rewards"]), po.Discounted(case["discount"])
    for truth in case["equilibria"]:
        profile = po.evaluate(game, truth["policy"], objective)
        assert profile.nash
        assert bool(profile.adversarial) == truth["adversarial"]
        np.testing.assert_allclose(
            po.solve(game, objective, near=profile).values, truth["values"], atol=1e-11
        )


@quick
@given(st.integers(0, 10**6), st.integers(1, 7), st.integers(1, 7), st.booleans())
def test_stage_games_agree_with_a_linear_programme(seed, height, width, tied):
    rng = np.random.default_rng(seed)
    a = rng.integers(-1, 2, (height, width)) if tied else rng.normal(size=(height, width))
    found = po.solve(po.Game(np.ones((1, height, width, 1)), [[a], [-a]]), po.Horizon(1))
    programme = optimize.linprog(
        np.append(np.zeros(height), -1),
        np.column_stack([-a.T, np.ones(width)]),
        np.zeros(width),
        [np.append(np.ones(height), 0)],
        [1],
        [(0, 1)] * height + [(None, None)],
    )
    assert found.values[0, 0] == pytest.approx(-programme.fun, abs=1e-9)


@pytest.mark.parametrize("shape", [(20, 4, 2, "zero-sum"), (5, 3, 2), (5, 2, 3)])
def test_random_games_are_solved(shape):
    for seed in range(40):
        assert po.solve(po.random_game(*shape, seed=seed)).exploitability < 1e-9


@quick
@given(st.integers(0, 10**6), st.sampled_from([(3, 3), (2, 3), (2, 2, 2), (1, 2)]), st.booleans())
def test_degenerate_games_pass_a_brute_force_check(seed, counts, zero_sum):
    game = tied_game(seed, 3, counts, zero_sum and len(counts) == 2)
    found = po.solve(game, po.Discounted(0.9))
    assert brute_exploitability(game, found.policies, 0.9) < 1e-8
    np.testing.assert_allclose(found.values, values_of(game, found.policies, 0.9), atol=1e-10)


@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_exploitability_of_any_policies(kind):
    game = po.random_game(3, 2, kind=kind)
    policies = list(np.random.default_rng(0).dirichlet([1, 1], (2, 3)))
    profile = po.evaluate(game, policies)
    assert game.kind == kind
    assert profile.exploitability == pytest.approx(brute_exploitability(game, policies, 0.95))
    assert not profile.nash


@quick
@given(st.integers(0, 10**6), st.booleans())
def test_every_stage_of_a_horizon_is_an_equilibrium(seed, zero_sum):
    game = tied_game(seed, 3, (3, 2), zero_sum)
    found = po.solve(game, po.Horizon(4))
    values = np.zeros((2, 3))
    for x, y in zip(found.policies[0][::-1], found.policies[1][::-1], strict=True):
        q = game.rewards + np.einsum("sabt,kt->ksab", game.transitions, values)
        values = np.einsum("ksab,sa,sb->ks", q, x, y)
        assert (np.einsum("sab,sb->sa", q[0], y).max(axis=1) <= values[0] + 1e-9).all()
        assert (np.einsum("sab,sa->sb", q[1], x).max(axis=1) <= values[1] + 1e-9).all()
    np.testing.assert_allclose(found.values, values, atol=1e-12)


@pytest.mark.parametrize("objective", [po.Discounted(0.9), po.Horizon(3)], ids=str)
@pytest.mark.parametrize("kind", ["cooperative", "zero-sum", "general-sum"])
def test_barred_actions_and_terminal_states(kind, objective):
    wide = po.random_game(4, 3, kind=kind, seed=1)
    barred = np.tile([True, False, True], (4, 1))
    masked = po.Game(wide.transitions, wide.rewards, terminal=[3], allowed=[barred, barred])
    moves, rewards = wide.transitions[:, ::2, ::2].copy(), wide.rewards[:, :, ::2, ::2].copy()
    moves[3], rewards[:, 3] = [0, 0, 0, 1], 0
    found, expected = po.solve(masked, objective), po.solve(po.Game(moves, rewards), objective)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-10)
    for policy in found.policies:
        assert not policy[..., 1].any()
        np.testing.assert_allclose(policy.sum(axis=-1), 1)


def test_sparse_games_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(logit, "_DENSE_UP_TO", 0)
    game = po.random_game(6, concentration=0.2, seed=3)
    thin = po.Game(sparse.csr_array(game.matrix), game.rewards)
    np.testing.assert_allclose(po.solve(thin, game.objective).values, po.solve(game).values)


def sparse_game(states, counts, seed, ties=False):
    """With two outcomes of each joint action, some barred actions and a terminal state."""
    rng, pairs = np.random.default_rng(seed), states * np.prod(counts)
    places = np.arange(pairs).repeat(2), rng.integers(states, size=2 * pairs)
    matrix = sparse.csr_array((rng.dirichlet([1, 1], pairs).ravel(), places), (pairs, states))
    rewards = rng.random((len(counts), states, *counts))
    allowed = [(rng.random((states, n)) < 0.8) | (np.arange(n) == 0) for n in counts]
    options = {"terminal": [1], "allowed": allowed, "objective": po.Discounted(0.9)}
    return po.Game(matrix, (2 * rewards).round() if ties else rewards, **options)


@pytest.mark.parametrize(("counts", "ties"), [((3, 4), False), ((3, 3), True), ((2, 2, 2), False)])
def test_a_large_game_is_annealed(counts, ties):
    game = sparse_game(80, counts, 0, ties)
    found = po.solve(game)
    assert "annealing" in found.selection
    assert_no_one_gains_in_a_step(found)


def assert_no_one_gains_in_a_step(found):
    game, counts = found.game, found.game.space.action_counts
    transitions = game.matrix.toarray().reshape(80, *counts, 80)
    for player, own in enumerate(game.space.own):
        q = game.rewards[player] + 0.9 * transitions @ found.values[player]
        for other in reversed(range(len(counts))):
            if other != player:
                q = np.einsum(
                    "s...a,sa->s...", np.moveaxis(q, other + 1, -1), found.policies[other]
                )
        assert (q - found.values[player, :, None])[own.allowed].max() < 1e-9


def test_a_large_games_equilibrium_is_followed():
    game = sparse_game(80, (3, 3), 1)
    before, rng = po.solve(game), np.random.default_rng(0)
    rewards = game.rewards + 1e-5 * rng.random(game.rewards.shape)
    moved = po.Game(game.matrix, rewards, terminal=[1], allowed=[s.allowed for s in game.space.own])
    after = po.solve(moved, game.objective, near=before)
    assert "given equilibrium" in after.selection
    np.testing.assert_allclose(after.values, before.values, atol=0.01)


def without_annealing(monkeypatch):
    monkeypatch.setattr(annealing, "_TEMPERATURES", [0.0])
    monkeypatch.setattr(annealing, "_ROUNDS", 0)


@pytest.mark.parametrize(("counts", "ties"), [((3, 4), False), ((3, 3), True), ((8, 1), False)])
def test_value_iteration_takes_over_from_annealing(monkeypatch, counts, ties):
    without_annealing(monkeypatch)
    found = po.solve(sparse_game(80, counts, 2, ties))
    assert "value iteration" in found.selection
    assert_no_one_gains_in_a_step(found)


@pytest.mark.slow
def test_a_game_of_soccers_size_whose_moves_are_scattered():
    rng, pairs = np.random.default_rng(112), 760 * 25
    places = np.arange(pairs).repeat(2), rng.integers(760, size=2 * pairs)
    matrix = sparse.csr_array((rng.dirichlet([1, 1], pairs).ravel(), places))
    found = po.solve(po.Game(matrix, rng.random((2, 760, 5, 5))), po.Discounted(0.9))
    assert found.exploitability < 1e-9


@quick
@given(st.integers(0, 2**32), st.floats(-14, -6))
def test_the_quick_certificate_passes_only_what_best_responses_do(seed, exponent):
    game = po.random_game(3, 2, 2 + seed % 2, seed=seed)
    found, slip = po.solve(game), 10**exponent
    assert is_plainly_nash(found)
    near = po.evaluate(game, [(1 - slip) * policy + slip / 2 for policy in found.policies])
    assert near.nash or not is_plainly_nash(near)


def test_the_path_is_followed_where_annealing_fails(monkeypatch):
    without_annealing(monkeypatch)
    monkeypatch.setattr(equilibria, "_GUESSES", 0)
    assert "logit path" in po.solve(po.random_game(50, 2, seed=1)).selection


def test_a_game_too_large_for_the_path_is_an_error_if_annealing_fails(monkeypatch):
    without_annealing(monkeypatch)
    monkeypatch.setattr(equilibria, "_GUESSES", 0)
    monkeypatch.setattr(equilibria, "_LAST_RESORT_UP_TO", 49)
    with pytest.raises(po.ConvergenceError, match=r"can be exploited by .* Use a horizon"):
        po.solve(po.random_game(50, 2, seed=1))


def test_a_players_units_do_not_select_the_equilibrium():
    game = po.random_game(seed=4)
    rescaled = po.Game(game.transitions, [1e9 * game.rewards[0] + 5e9, 1e-9 * game.rewards[1]])
    found = po.solve(rescaled, game.objective)
    np.testing.assert_allclose(found.policies, po.solve(game).policies, atol=1e-8)


def test_the_logit_path_selects_the_risk_dominant_equilibrium():
    stag_hunt = np.array([[4, 0], [3, 3]])
    game = po.Game(np.ones((1, 2, 2, 1)), [[stag_hunt], [stag_hunt.T]])
    assert po.solve(game, po.Discounted(0.5)).labelled() == {0: {0: {1: 1}}, 1: {0: {1: 1}}}


def test_an_answer_that_is_not_certified_is_an_error(monkeypatch):
    monkeypatch.setattr(equilibria, "minimax", lambda *_: [np.full((1, 5, 3), 1 / 3)] * 2)
    with pytest.raises(po.ConvergenceError, match="can be exploited by"):
        po.solve(po.random_game(kind="zero-sum"))


def test_the_papers_conditions_against_brute_force():
    game = po.random_game(2, 2, players=3, seed=2)
    found = po.solve(game)
    losses, gains = [], []
    for keeper in range(3):
        choices = [
            [p] if k == keeper else pure_policies(game, k) for k, p in enumerate(found.policies)
        ]
        for policies in itertools.product(*choices):
            change = values_of(game, policies, 0.95) - found.values
            losses.append(-change[keeper].min())
            gains.append(np.delete(change, keeper, axis=0).max())
    assert found.adversarial.violation == pytest.approx(max(losses))
    assert found.assumption_4_1.violation == pytest.approx(max(gains))
    assert not found.assumption_4_1
    assert po.solve(po.random_game()).assumption_4_1  # always, with two players


def test_soccer():
    game = po.soccer()
    found = po.solve(game)

    def after(state, a, b):
        row = (game.states.find(state) * 5 + game.actions[0].find(a)) * 5 + game.actions[1].find(b)
        chances = game.matrix[[row]].toarray()[0]
        return {game.states[at]: chances[at] for at in chances.nonzero()[0]}

    assert len(game.states) == 760
    assert after("A12* B11", "west", "stand") == {"A12 B11*": 1}
    assert after("A12* B11", "west", "north") == {"A12 B01*": 0.5, "A11* B01": 0.5}
    assert after("A10* B33", "west", "south") == {"A13* B21": 0.5, "A13 B21*": 0.5}
    assert after("A00* B33", "west", "south") == {"A00* B33": 1}
    assert found.exploitability < 1e-10
    assert found.values[0, game.states.find("A10* B33")] == pytest.approx(1)
    assert found.value == pytest.approx([0, 0], abs=1e-10)  # the pitch is symmetric


MOVES, REWARDS = np.full((2, 2, 3, 2), 0.5), np.zeros((2, 2, 2, 3))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: po.Game(MOVES, REWARDS[0]), r"indexed \[player, state"),
        (lambda: po.Game(MOVES[:, :, :2], REWARDS), r"needs shape \(2, 2, 3, 2\)"),
        (lambda: po.Game(MOVES * 0.9, REWARDS), r"state 0, action \(0, 0\) sum to 0.9"),
        (lambda: po.Game(MOVES, REWARDS * np.nan), "must be finite"),
        (lambda: po.Game(MOVES, REWARDS, actions=[["a", "b"], ["c"]]), "rewards needs shape"),
        (lambda: po.Game(MOVES, REWARDS, players=["A"]), "for each of the players"),
        (lambda: po.solve(po.Game(MOVES, REWARDS)), "a discount or a horizon"),
        (lambda: po.solve(po.coordination(), po.AverageReward()), "not average reward"),
        (lambda: po.solve(po.coordination(), near=po.solve(po.random_game())), "same states"),
        (lambda: po.evaluate(po.coordination(), [[0, 0], [0, 7]]), "Player 1: "),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(po.InputError, match=message):
        attempt()


def test_stationary_policies_can_be_the_guess_over_a_horizon():
    game, objective = (
        po.Game(np.ones((1, 2, 2, 1)), [[np.diag([2, 1])], [np.diag([1, 2])]]),
        po.Horizon(3),
    )
    for action, values in enumerate([[6, 3], [3, 6]]):
        guess = po.evaluate(game, [[action], [[action]] * 3], objective)
        assert po.solve(game, objective, near=guess).value == pytest.approx(values)


@pytest.mark.parametrize("objective", [po.Discounted(0.9), po.Horizon(3)])
def test_a_long_solve_shows_progress_at_a_terminal(objective, monkeypatch):
    from rich.progress import Progress

    steps = []
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setattr(Progress, "advance", lambda _, task, amount: steps.append(amount))
    po.solve(po.random_game(), objective)
    assert not steps
    for name in ("_MANY_STAGE_GAMES", "_MANY_UNKNOWNS"):
        monkeypatch.setattr(f"posterity.solvers.games.equilibria.{name}", 1)
    po.solve(po.random_game(), objective)
    assert sum(steps) == pytest.approx(1)
    assert np.count_nonzero(steps) > 4
