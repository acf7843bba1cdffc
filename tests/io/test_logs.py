import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from posterity._core.errors import InputError
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import GameReading, Reading
from posterity.mdp.columns import Variables

HEADER = "subject,time,state,action,reward\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, horizon=0, **options):
        (tmp_path / "log.csv").write_bytes(
            (text if "action" in text.lower() else HEADER + text).encode()
        )
        return read_log(tmp_path / "log.csv", Reading(**options), horizon)

    return read_text


def steps(log):
    rows = log.trajectories
    states, actions = [*rows.space.states, "end"], rows.space.actions
    columns = zip(rows.states, rows.actions, rows.rewards, rows.outcomes, strict=True)
    return [(states[s], actions[a], r, states[after]) for s, a, r, after in columns]


def test_a_reward_follows_its_own_row_and_no_step_crosses_subjects(read):
    log = read("q,2,y,b,3\np,1,x,a,0\nq,1,z,a,2\np,3,z,a,1\np,2,y,b,10\n")
    assert steps(log) == [("x", "a", 0, "y"), ("y", "b", 10, "z"), ("z", "a", 2, "y")]
    assert list(log.account.unused.values()) == [2]
    assert log.trajectories.starts.tolist() == [0, 2]


def test_rewards_and_endings_on_arrival(read):
    text = "subject,time,state,action,reward,terminated\np,1,x,a,,0\np,2,y,b,5,0\np,3,x,,7,1\n"
    assert steps(read(text, reward_on_arrival=True)) == [("x", "a", 5, "y"), ("y", "b", 7, "end")]


def test_an_ending_starts_a_new_episode(read):
    text = "subject,time,state,action,reward,done\np,1,x,a,1,yes\np,2,y,a,2,no\np,3,x,a,3,TRUE\n"
    log = read(text, terminated="done")
    assert steps(log) == [("x", "a", 1, "end"), ("y", "a", 2, "x"), ("x", "a", 3, "end")]
    assert (log.trajectories.starts.tolist(), log.trajectories.steps.tolist()) == (
        [0, 1],
        [0, 0, 1],
    )


def test_a_terminal_row_only_supplies_its_state(read):
    log = read("p,1,ill,a,1\np,2,Dead,,\n", terminal_states=["dead", "cured"])
    assert steps(log) == [("ill", "a", 1, "Dead")]
    assert log.trajectories.terminated.all()
    assert "'cured' never occurs" in log.account.notes[0]


def test_every_row_is_accounted_for(read):
    rows = "p,1,x,a,1\np,1,X ,a,1\np,2,x,,1\np,3,x,a,NA\np,4,x,a,1\np,5,,a,1\np,6,x,a,1\n"
    log = read(rows + "p,9,x,a,1\np,10,x,a,1\n,1,x,a,1\np,,x,a,1\n")
    assert len(steps(log)) == 2
    assert len(log.account.unused) == 9
    assert set(log.account.unused.values()) == {1}
    assert log.account.to_dict()["used"] == 2


def test_missed_visits(read):
    def count(times, **options):
        return len(steps(read("".join(f"p,{time},x,a,1\n" for time in times), **options)))

    assert count([0, 7, 14, 28, 35, 43]) == 4
    assert count([0, 7, 14, 28, 35, 43], max_gap=14) == 5
    assert count([0, 1, 3, 7, 15, 31, 63]) == 6  # irregular, so no visit was due
    assert count(["2023-12", "2024-01", "2024-02", "2024-03", "2024-05"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d.%m.%y"),
        *("%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%m/%d/%Y %I:%M %p"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+02:00", "%d/%m/%Y %H:%M"),
    ],
)
def test_date_spellings(read, spelling):
    days = pd.date_range("2023-12-29", periods=7).delete(5)
    rows = [f'p,"{day:{spelling}}",{at},a,1\n' for at, day in enumerate(days)]
    assert [step[::3] for step in steps(read("".join(rows[::-1])))] == [
        (s, s + 1) for s in range(4)
    ]


def test_ambiguous_dates_matter_only_if_they_change_the_steps(read):
    assert len(steps(read("p,01/02/2024,x,a,1\np,02/02/2024,y,a,1\n"))) == 1
    rows = "p,01/02/2024,x,a,1\np,02/01/2024,y,a,1\n"
    with pytest.raises(InputError, match=r"day-first or month-first in rows 2 .*--date-order"):
        read(rows)
    assert steps(read(rows, date_order="dmy"))[0][0] == "y"
    assert steps(read(rows, date_order="mdy"))[0][0] == "x"


def test_the_same_log_however_it_is_saved(read, tmp_path):
    clean = HEADER + "1,0.5,None,0.5,1.5\n1,1.0,Na,2.0,-2\n1,1.5,None,0.5,0\n1,2.0,Na,2.0,0\n"
    messy = (
        "Visits\n\nSUBJECT; Time;State;Action;Reward\n1;1,5;none ;0,5;0\n;;;;\n"
        "1,0;0,5;None;0,5;1,5\n1;1;Na;2,0;-2\n1;2;Na;2,0;0\n"
    )
    expected = [("None", 0.5, 1.5, "Na"), ("Na", 2, -2, "None"), ("None", 0.5, 0, "Na")]
    frame = pd.read_csv(io.StringIO(clean), keep_default_na=False)
    pl.DataFrame(frame.to_dict("list")).write_parquet(tmp_path / "log.parquet")
    assert steps(read(clean)) == steps(read(messy)) == expected
    for source in (frame, pl.read_parquet(tmp_path / "log.parquet"), tmp_path / "log.parquet"):
        assert steps(read_log(source, Reading())) == expected


def test_unicode_forms_of_a_label_are_one(read):
    log = read("\u00e9,1,caf\u00e9,a,1\ne\u0301,2,cafe\u0301,a,1\n")
    assert (len(steps(log)), len(log.trajectories.space.states)) == (1, 1)


def test_missing_markers(read):
    assert len(steps(read("p,1,x,NA,1\np,2,x,a,NA\np,3,x,a,1\np,4,x,a,1\n"))) == 1
    assert (
        len(steps(read("p,1,x,?,1\np,2,x,a,-99.0\np,3,x,a,1\np,4,x,a,1\n", missing=["?", -99])))
        == 1
    )


def test_several_columns_and_bins(read):
    text = "id,time,sugar,mood,action,reward\n"
    text += "1,1,6.9,low,a,1\n1,2,7,ok,a,1\n1,3,9,ok,a,1\n1,4,,gone,,\n"
    options = {"subject": "id", "state": ["sugar", "mood"], "terminal_states": "gone"}
    log = read(text, bins={"sugar": [7, 8.5]}, **options)
    assert [step[3] for step in steps(log)] == [("7 to <8.5", "ok"), (">=8.5", "ok"), "gone"]
    assert log.trajectories.terminated.tolist() == [False, False, True]
    halves = read("".join(f"p,{at},{at / 7},a,1\n" for at in range(101)), bins={"state": 2})
    assert np.bincount(halves.trajectories.states).tolist() == [50, 50]


def test_a_final_stage_needs_no_next_row(read):
    assert len(steps(read("state,action,reward\nx,a,1\nx,a,1\ny,b,0\n", horizon=1))) == 3
    assert len(steps(read("p,1,first,a,0\np,2,second,a,1\n", horizon=2))) == 2
    assert (
        len(steps(read("p,1,x,a,0\np,2,x,a,1\n", horizon=2))) == 1
    )  # x also goes on, so it is censored


def test_rewards_and_allowed_actions_stated_apart(read):
    text = "subject,time,Level,action\np,1,x,a\np,2,y,b\np,3,x,a\n"
    costs = pd.DataFrame({"level": ["X", "y"], "action": ["a", "B"], "reward": [-1, -2]})
    log = read(text, state="Level", reward_table=costs, allowed=costs.head(1))
    assert log.trajectories.rewards.tolist() == [-1, -2]
    assert log.trajectories.space.allowed.tolist() == [[True, False], [True, True]]
    log = read(text, state="Level", reward=lambda s, a, after: after == "y", allowed={"y": "b"})
    assert log.trajectories.rewards.tolist() == [1, 0]
    assert log.trajectories.space.allowed.tolist() == [[True, True], [False, True]]
    with pytest.raises(InputError, match="no reward for state 'y', action 'b'"):
        read(text, state="Level", reward_table=costs.head(1))


def test_an_export_of_a_study_is_read_as_it_is(read):
    log = read(
        "key,subject,time,state,action,probability,reward,next_state,terminated\n"
        "k1,p,1,x,a,0.5,1,y,False\nk2,p,9,x,a,0.25,0,,True\nk3,q,1,y,a,0.5,,,False\n"
    )
    assert steps(log) == [("x", "a", 1, "y"), ("x", "a", 0, "end")]
    assert log.trajectories.probabilities.tolist() == [0.5, 0.25]
    assert log.incomplete.states.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("p,1,x,a,1\np,2,x,a,1\np,1,x,b,1\n", {}, r"one subject and time in rows 2 \('1'\), 4"),
        ("p,1,x,a,1\n\np,2,x,a,high\n", {}, r"not a finite number in row 4 \('high'\)"),
        ("p,1,x,a,1\np,soon,x,a,1\n", {}, r"time that cannot be read in rows? .*'soon'"),
        ("p,1,x,a,1\nq,1,x,a,1\n", {}, "use a horizon of 1"),
        ("subject,state,action,reward\np,x,a,1\np,x,a,2\n", {}, "column of their times"),
        ("p,1,x,a,2\n", {"probability": "reward"}, "impossible probability in row 2"),
        ("p,1,x,a,2\n", {"terminal_states": "y"}, "'y' is not in the log"),
        ("p,1,1,a,2\n", {"bins": {"state": [2, 1]}}, "finite numbers that increase"),
        ("p,1,1,a,2\n", {"bins": {"time": 2}}, "not a column of the state"),
        ("p,1,7,a,2\n", {"states": 3}, "Unknown state 7"),
        ("".join(f"p,{at},{at / 7},a,1\n" for at in range(50)), {}, "looks continuous.*--bins"),
    ],
)
def test_refusals(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


ROW = st.tuples(st.sampled_from(["x", "y", None]), st.sampled_from([0, 1, None]), st.booleans())


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.dictionaries(st.tuples(st.integers(0, 2), st.integers(0, 4)), ROW, min_size=3))
def test_steps_match_a_row_by_row_reading(rows):
    rows |= {(9, 0): ("z", 0, True)}
    seen = [
        (state, "a", reward, "end" if ends else after)
        for (subject, time), (state, reward, ends) in sorted(rows.items())
        for after in [rows.get((subject, time + 1), [None])[0]]
        if state and reward is not None
    ]
    went_on, endings = ([step for step in seen if (step[3] == "end") == ends] for ends in (0, 1))
    lost = [
        np.mean([after is None for state, *_, after in went_on if state == ending[0]] or 0)
        for ending in endings
    ]
    columns = ["subject", "time", "state", "reward", "terminated"]
    frame = pd.DataFrame([(*key, *row) for key, row in rows.items()], columns=columns)
    log = read_log(frame.assign(action="a"), Reading(max_gap=1))
    assert [step for step in steps(log) if step[3] != "end"] == [s for s in went_on if s[3]]
    assert all(step in endings for step in steps(log) if step[3] == "end")
    assert log.trajectories.terminated.sum() == pytest.approx(len(endings) - sum(lost), abs=0.501)
    assert len(steps(log)) + sum(log.account.unused.values()) == len(rows)
    assert np.all(np.diff(log.trajectories.episodes) >= 0)


@pytest.mark.parametrize("marks", ["0100", "0010"])
def test_a_row_that_only_shows_how_an_episode_ended_starts_none(read, marks):
    rows = ["p,1,x,a,1", "p,2,x,a,2", "p,3,y,,", "p,4,x,,"]
    text = "".join(f"{row},{mark}\n" for row, mark in zip(rows, marks, strict=True))
    log = read(HEADER.replace("\n", ",terminated\n") + text)
    assert steps(log) == [("x", "a", 1, "x"), ("x", "a", 2, "end")]
    assert log.trajectories.starts.tolist() == [0, 0]


def test_a_reward_on_a_terminal_row_is_not_dropped_silently(read):
    log = read("p,1,ill,a,1\np,2,dead,,-9\n", terminal_states="dead")
    assert "--reward-on-arrival" in log.account.notes[0]


def test_censoring_does_not_raise_the_risk_of_ending(read):
    fates = ["1"] * 8 + ["01"] * 4 + ["00"] * 4  # each step ends with chance 1/2
    text = HEADER.replace("\n", ",terminated\n") + "".join(
        f"{who},{time},x,a,1,{ends}\n"
        for who, fate in enumerate(fates)
        for time, ends in enumerate(fate)
    )
    log = read(text)
    assert (len(steps(log)), log.trajectories.terminated.mean(), log.account.to_dict()["used"]) == (
        16,
        0.5,
        16,
    )


def test_endings_that_come_late_are_not_taken_for_missed_visits(read):
    text = "".join(
        f"{who},0,x,a,1\n{who},1,x,a,1\n{who},2,x,a,1\n{who},{3 + who % 2 * 4},dead,,\n"
        for who in range(40)
    )
    with pytest.raises(InputError, match=r"50% of endings come after a long gap.*--max-gap"):
        read(text, terminal_states="dead")
    assert read(text, terminal_states="dead", max_gap=np.inf).trajectories.terminated.sum() == 40


def test_visits_a_week_either_side_of_each_month_are_not_missed(read):
    days = 30 * np.arange(400) + np.random.default_rng(0).integers(-7, 8, 400)
    assert len(steps(read("".join(f"p,{day},x,a,1\n" for day in days)))) >= 395


def test_the_odd_one_out_in_a_frames_column_of_objects():
    frame = pd.DataFrame(
        {"time": range(5000), "state": 1, "action": 0, "reward": 0.5}, dtype=object
    )
    frame.loc[7, "state"], frame.loc[[20, 30, 40], "reward"] = "ill", [None, np.nan, pd.NA]
    log = read_log(frame, Reading())
    assert (list(log.trajectories.space.states), len(steps(log))) == (["1", "ill"], 4996)
    frame.loc[7, "reward"] = "oops"
    with pytest.raises(InputError, match=r"row 8 \('oops'\)"):
        read_log(frame, Reading())


def test_a_continuous_action_is_refused(read):
    with pytest.raises(InputError, match="action looks continuous"):
        read("".join(f"p,{time},x,{time / 7},1\n" for time in range(100)))


def test_true_and_false_are_rewards_in_a_file_as_in_a_frame(read):
    text = "p,1,x,a,True\np,2,x,a,FALSE\np,3,x,a,\n"
    frame = pd.read_csv(io.StringIO(HEADER + text))
    assert (
        read(text).trajectories.rewards.tolist()
        == read_log(frame, Reading()).trajectories.rewards.tolist()
        == [1, 0]
    )


@pytest.mark.parametrize(
    "times", [pd.period_range("2024-01", periods=4, freq="M"), pd.to_timedelta(range(4), "D")]
)
def test_pandas_bins_periods_and_durations(times):
    levels = pd.cut([1, 3, 1, np.nan], [0, 2, 4])
    frame = pd.DataFrame({"time": times, "state": levels, "action": "a", "reward": 1})[::-1]
    assert [step[0] for step in steps(read_log(frame, Reading()))] == ["(0.0, 2.0]", "(2.0, 4.0]"]
    assert frame["state"].dtype == "category"


def test_a_misspelt_state_among_the_allowed_pairs_is_pointed_out(read):
    log = read("p,1,mild,a,1\np,2,bad,b,1\n", allowed={"mild": "a", "bda": "a"})
    assert "state 'bda'" in log.account.notes[0]


@pytest.mark.parametrize(("visits", "leaves", "lags"), [(2, 0, 0), (3, 0, 1), (30, 0.5, 0)])
def test_censoring_does_not_raise_the_risk_of_ending_in_continuous_states(visits, leaves, lags):
    rng, shape = np.random.default_rng(0), (8000, visits)
    state, ends = rng.normal(size=shape), rng.random(shape) < 0.3
    stops = ends | (rng.random(shape) < leaves * (state > 0))
    seen = stops.cumsum(axis=1) - stops == 0
    subject, time = seen.nonzero()
    frame = pd.DataFrame(
        {"subject": subject, "time": time, "x": state[seen], "terminated": ends[seen]}
    ).assign(action=rng.integers(2, size=len(time)), reward=1.0)
    log = read_log(frame, Reading(state="x"), variables=Variables(["x"], lags=lags))
    is_high, ended = log.trajectories.states[:, 0] > 0, log.trajectories.terminated
    assert [ended[is_high].mean(), ended[~is_high].mean()] == pytest.approx([0.3, 0.3], abs=0.03)
    assert len(ended) + sum(log.account.unused.values()) == len(frame)


def test_a_games_log_has_joint_actions_and_a_reward_for_each_player():
    frame = pd.DataFrame(
        {"time": range(4), "state": "x", "action_a": list("llrl"), "action_b": list("udud")}
    ).assign(reward_a=[1, 2, 3, 4], reward_b=[-1, None, -3, -4])
    options = dict.fromkeys(["action", "reward", "actions", "allowed"])
    log = read_log(frame, GameReading.of(frame, True, state="state", **options))
    rows = log.trajectories
    assert [rows.space.actions[at] for at in rows.actions] == [("l", "u"), ("r", "u")]
    assert rows.rewards.tolist() == [[1, -1], [3, -3]]
    assert log.incomplete.steps.tolist() == [1, 3]


def test_measured_states_need_no_next_row_at_the_end_of_a_horizon():
    frame = pd.DataFrame({"subject": [0, 0, 1], "time": [0, 1, 0], "x": [0.5, 1.5, 2.5]})
    frame = frame.assign(action="a", reward=[1, 2, 3])
    log = read_log(frame, Reading(state="x"), 2, Variables("x"))
    assert log.trajectories.terminated.tolist() == [False, True]
    assert log.incomplete.rewards.tolist() == [3]
