import numpy as np
import pandas as pd
import pytest

import posterity as po

LINE = {"states": po.Variables(["x"]), "actions": ["rest", "push"], "reward_range": None}


def step(x, action, rng):
    """A push costs now, and pays by what it adds to x, which is the more the lower x is."""
    push = action == "push"
    return x - 0.5 * push + rng.normal(0, 0.1), 0.5 * x + push * (1 - 0.4 * x) + rng.normal(0, 0.1)


def test_a_study_learns_where_to_act_and_its_export_can_be_fitted(create):
    """With two steps, a first push gains 1 − 0.4x − 0.5, and a last one only costs."""
    study = create(**LINE, objective=po.Horizon(2), update_every="manual", floor=0.1)
    rng = np.random.default_rng(0)
    for subject, x in enumerate(rng.uniform(-1, 3, 60)):
        for day in range(2):
            decision = study.decide(f"{subject}-{day}", subject, {"x": x})
            assert decision.probability == 0.5
            reward, x = step(x, decision.action, rng)
            if subject:
                study.record(decision.key, reward, [x])
    study.record("1-0", 1e6, 0.0)
    study.record("1-0", *study.history().iloc[0][["reward", "next_x"]], restore=True)
    assert study.update() == 1

    study = po.Study(study.path)
    pushes = [
        study.decide(at, "new", x, step=day).probabilities["push"]
        for at, (x, day) in enumerate([(0, 1), (2.5, 0), (0, 0)])
    ]
    assert pushes == pytest.approx([0.1, 0.1, 0.9])
    assert study.status()["policy"][1]["probability"] == pushes[-1]
    assert study.audit()
    assert study.export()["next_x"].isna().sum() == 5
    assert study.fit(draws=100).to_dict()["transitions"] == 118


def test_a_horizon_of_one_needs_no_next_states(create):
    study = create(**LINE, objective=po.Horizon(1), update_every=100)
    rng = np.random.default_rng(0)
    for key, x in enumerate(rng.normal(size=100)):
        study.record(key, rng.normal(x * (study.decide(key, key, x).action == "push"), 0.3))
    pushes = [study.decide(f"at {x}", "new", x).probabilities["push"] for x in (-1, 1)]
    assert pushes == pytest.approx([0.025, 0.975])
    gain = study.fit(draws=100).gain
    assert gain.low < 1 / np.sqrt(2 * np.pi) < gain.high  # E max(x, 0)


def test_a_pilot_with_lags_is_the_prior(create):
    rng, rows = np.random.default_rng(0), []
    for subject, x in enumerate(rng.normal(size=20)):
        for day in range(6):
            action = rng.choice(LINE["actions"])
            reward, after = step(x, action, rng)
            rows.append(
                {"subject": subject, "time": day, "x": x, "action": action, "reward": reward}
            )
            x = after
    lagged = LINE | {"states": po.Variables(["x"], lags=1), "objective": po.Discounted(0.5)}
    study = create(**lagged, pilot=pd.DataFrame(rows))
    assert study.design["pilot"]["used"] == 20 * 4
    state = {"x": -0.5, "x[-1]": -1.0, "action[-1]": 0.0}
    decision = study.decide("k", "p1", state)
    assert decision.probabilities["push"] > 0.9
    assert study.decide("k", "p1", [-0.5, -1, 0]) == decision
    study.record("k", 0.0, {"x": 1.0})
    assert study.record("k", 0.0, [1.0, -0.5, 0.0]).status == "repeated"
    study.record("k", 0.0, terminated=True)
    assert study.decide("next", "p1", state).version == 1
    for bad in ([1.0], [np.nan, 0, 0], [[1, 1, 0]] * 2):
        with pytest.raises(po.InputError):
            study.decide("bad", "p1", bad)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": po.Variables(["reward"])}, "two columns"),
        ({"prior": po.Linear([lambda states, actions: states[:, 0]])}, "no code"),
        ({"prior": po.Linear(["y"])}, "Cannot read the feature"),
        ({"prior": "gp"}, "only a Linear prior"),
        ({"agent": "ucrl2"}, "ucrl2"),
        ({"floor": 0.6}, "every state"),
        ({"objective": po.Horizon(1000)}, "over the limit"),
    ],
)
def test_bad_settings_are_refused_at_creation(create, changes, message):
    with pytest.raises(po.InputError, match=message):
        create(**LINE | changes)


@pytest.mark.slow
def test_survivors_who_drop_out_do_not_make_their_action_look_riskier(create):
    """Resting has the lower risk, 0.1 against 0.2, but most of its survivors are not seen again."""
    variables = po.Variables(["x", "weather"], inputs="weather")
    study = create(**LINE | {"states": variables}, update_every="manual")
    rng = np.random.default_rng(0)
    for key in range(800):
        action, (now, after) = LINE["actions"][key % 2], rng.normal(size=(2, 2))
        ends, leaves = key // 2 % 10 <= key % 2, action == "rest" and rng.random() < 0.8
        study.decide(key, key, now)
        after = None if ends or leaves else after
        study.record(key, 1.0, after, ends, delivered=action, dropout=leaves and not ends)
    study.update()
    assert study.decide("new", "new", [0, 0]).probabilities["rest"] > 0.9
