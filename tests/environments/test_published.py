import importlib.util

import gymnasium
import numpy as np
import pytest

import posterity as po


def test_the_best_room_of_sixarms_is_the_hardest_to_enter():
    arms = po.environment("sixarms")
    assert po.solve(arms).gain == pytest.approx(6000)
    # From the hub, V = .95 (.01 × 6000/.05 + .99 V).
    assert po.solve(arms, po.Discounted(0.95)).value == pytest.approx(1140 / 0.0595)


@pytest.mark.parametrize("size", [1, 2, 5, 12])
def test_stochastic_deepsea_pays_only_if_no_move_fails(size):
    sea = po.deepsea(size, seed=1, stochastic=True)
    holds = 1 - 1 / size
    # Moves right are paid for until the first that fails.
    best = holds ** (size - 1) - 0.01 / size * sum(holds**step for step in range(size))
    assert po.solve(sea).value == pytest.approx(best)
    assert np.count_nonzero(sea.reward_noise.any(axis=1)) == min(size, 2)


@pytest.mark.parametrize("branching", [1, 4, 12])
def test_each_pair_of_a_garnet_has_that_many_successors(branching):
    garnet = po.environment("garnet", states=12, actions=3, branching=branching, seed=2)
    rows = garnet.transitions.toarray()
    assert ((rows > 0).sum(axis=1) == branching).all()
    assert rows.any(axis=0).sum() > 8


def test_a_bandit_pays_the_means_and_noise_that_it_was_given():
    env = po.to_gymnasium(po.environment("bandit", means=[0.5, 2.5], sd=[0.01, 2]))
    env.reset(seed=0)
    paid = [[(env.step(arm)[1], env.reset())[0] for _ in range(2000)] for arm in (0, 1)]
    assert np.mean(paid, axis=1) == pytest.approx([0.5, 2.5], abs=0.15)
    assert np.std(paid, axis=1) == pytest.approx([0.01, 2], rel=0.1)
    assert env.mdp.reward_range == (0, 3)
    assert po.environment("bandit:arms=4").is_bernoulli


def test_a_bandits_means_may_be_listed_in_its_name():
    bandit = po.environment("bandit:means=0.2, -1,3,sd=1,2,0.5")
    assert bandit.mean_rewards.tolist() == [[0.2, -1, 3]]
    assert bandit.reward_noise.tolist() == [[1, 2, 0.5]]
    with pytest.raises(po.InputError, match="Cannot read"):
        po.environment("bandit:means=0.2,high")
    with pytest.raises(po.InputError, match="arms must be"):
        po.environment("bandit:arms=1,000")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"means": []}, "one for each arm"), ({"sd": [1, 2]}, "each of the 10 arms")],
)
def test_a_faulty_bandit_is_refused(options, message):
    with pytest.raises(po.InputError, match=message):
        po.environment("bandit", **options)


@pytest.mark.slow
def test_blackjack_is_the_game_that_gymnasium_deals():
    solution, table = po.solve(po.environment("blackjack")), gymnasium.make("Blackjack-v1")
    table.reset(seed=0)
    errors = {"stick": [], "hit": []}
    for _ in range(30_000):
        (total, showing, ace), _ = table.reset()
        hand, is_over = (total, showing, bool(ace), total == 21), False
        expected, first = solution.values[solution.mdp.states.find(hand)], solution.action(hand)
        while not is_over:
            (total, _, ace), reward, is_over, *_ = table.step(int(solution.action(hand) == "hit"))
            hand = total, showing, bool(ace), False
        errors[first].append(reward - expected)
    for each in errors.values():
        assert abs(np.mean(each)) < 3 * np.std(each) / np.sqrt(len(each))
    # Sutton and Barto's figure 5.2: against a 2, hit a hard 12 and stick on 13.
    assert [solution.action((total, 2, False, False)) for total in (12, 13)] == ["hit", "stick"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("icu_sepsis"), reason="needs icu-sepsis")
def test_icu_sepsis_has_its_published_optimum():
    assert po.solve(po.environment("icu-sepsis")).value == pytest.approx(0.88, abs=0.005)


def test_icu_sepsis_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(po.InputError, match="pip install icu-sepsis"):
        po.environment("icu-sepsis")
