import numpy as np
import pandas as pd
import pytest

import posterity as po

GAME = po.random_game(3, 2, kind="zero-sum", seed=1)


@pytest.fixture(scope="module")
def run():
    return po.play(GAME, "ds-psrl:exploration=1", steps=6000)


def fitted(log, **options):
    return po.fit_game(log, GAME.objective, **{"draws": 30} | options)


def test_the_truth_is_recovered(run):
    found = fitted(run.to_frame(), draws=200)
    low, high = found.equilibrium_value.interval(0.99)
    truth = po.solve(GAME).value
    assert (low < truth).all()
    assert (truth < high).all()
    assert (high - low < 0.1 * np.abs(truth)).all()
    assert found.equilibrium.game.kind == "zero-sum"
    assert (found.withheld, found.rows["used"]) == ({}, 6000)
    np.testing.assert_array_equal(found.posterior.visits, run.posterior.visits)
    assert "equilibrium_value of 1: -" in str(found)
    assert found.plot().axes[3].get_xlabel() == "equilibrium_value of 1"


def test_the_posterior_keeps_the_logs_start(run):
    log = run.to_frame()
    found = fitted(log[log.state.eq(2).argmax() :])
    again = po.infer_game(found.posterior, GAME.objective, draws=30)
    np.testing.assert_array_equal(again.value.draws, found.value.draws)


def test_a_shuffled_and_untidy_file_gives_the_same(run, tmp_path):
    log = run.to_frame()
    names = {"action_0": "Action 0", "reward_1": "REWARD-1", "state": "State"}
    untidy = pd.concat([log, log[:5]]).sample(frac=1, random_state=0).rename(columns=names)
    (tmp_path / "log.csv").write_text(
        "A game\n\n" + untidy.to_csv(sep=";", decimal=",", index=False)
    )
    np.testing.assert_allclose(fitted(tmp_path / "log.csv").value.draws, fitted(log).value.draws)


def test_named_columns_known_rewards_and_given_policies(run):
    log = run.to_frame().rename(columns={"action_0": "ours", "action_1": "theirs"})
    log = log[["time", "state", "ours", "theirs"]]
    policies = {"ours": [0, 1, 0], "theirs": [1, 1, 0]}
    found = fitted(log, action=["ours", "theirs"], rewards=GAME.rewards, policies=policies)
    truth = po.evaluate(GAME, list(policies.values()))
    assert found.value.mean == pytest.approx(truth.value, abs=4 * found.value.sd[0])
    assert found.exploitability.mean == pytest.approx(truth.exploitability, rel=0.1)
    assert found.rows["used"] == 5999


def test_a_row_that_lacks_one_players_entry_is_set_aside(run):
    log = run.to_frame().astype({"action_1": float})
    log.loc[3, "action_1"] = log.loc[7, "reward_1"] = np.nan
    found = fitted(log)
    assert found.rows["unused"] == {"no action": 1, "no reward": 1}
    np.testing.assert_allclose(found.posterior.mean().rewards, GAME.rewards, atol=0.01)


def test_episodes_that_end_and_actions_that_are_barred():
    rng = np.random.default_rng(0)
    kick, dive = rng.choice(["left", "right"], 4000), rng.choice(["left", "right"], 4000)
    goal = 1.0 * (rng.random(4000) < np.where(kick == dive, 0.5, 0.9))
    columns = {"action_kicker": kick, "action_keeper": dive, "reward_kicker": goal}
    log = pd.DataFrame(columns | {"reward_keeper": 1 - goal, "state": "kick"})
    options = {
        "actions": [["left", "middle", "right"], None],
        "allowed": {"kicker": {"kick": ["left", "right"]}, "keeper": None},
    }
    document = po.fit_game(log, po.Horizon(1), draws=30, **options).to_dict()
    assert document["equilibrium_value"]["kicker"]["estimate"] == pytest.approx(0.7, abs=0.03)
    assert document["policy"]["keeper"]["kick"]["left"] == pytest.approx(0.5, abs=0.06)


def test_a_log_with_no_players_is_refused():
    with pytest.raises(po.InputError, match="action_NAME"):
        fitted(pd.DataFrame({"state": [0], "action": [0], "reward": [0]}))


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="sujbect"):
        po.fit_game(pd.DataFrame(), GAME.objective, sujbect="id")
