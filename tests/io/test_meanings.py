"""Cells that could be taken for something else: markers, codes, times, marks and probabilities."""

import numpy as np
import pandas as pd
import pytest

import posterity as po
from posterity import InputError
from posterity.io.logs.reader import read_log
from posterity.io.logs.reading import Reading


def read(horizon=0, options=None, **columns):
    frame = pd.DataFrame({"action": "a", "reward": 1} | columns)
    return read_log(frame, Reading(**options or {}), horizon)


def states_of(cells, **options):
    return list(read(1, options, state=cells).trajectories.space.states)


def in_order(times, **options):
    """Each step, as the places in the list of its two times."""
    log = read(0, options, time=times[::-1], state=list(range(len(times)))[::-1])
    pairs = zip(log.trajectories.states, log.trajectories.next_states, strict=True)
    return [(int(now), int(after)) for now, after in pairs]


@pytest.mark.parametrize("marker", ["NA", "#N/A", "n/a", "NULL", "\\N", ".", ".a", "<NA>", "nan"])
def test_a_marker_for_missing_is_no_label(marker):
    log = read(1, state=["low", marker, "high", "None"])
    assert list(log.trajectories.space.states) == ["high", "low", "None"]
    assert log.account.unused == {"no state": 1}
    assert f"--not-missing {marker}" in log.account.notes[0]


@pytest.mark.parametrize("options", [{"not_missing": "NA"}, {"states": ["EU", "NA"]}])
def test_na_may_be_a_label_and_is_still_missing_among_numbers(options):
    log = read(1, options, state=["EU", "NA", "NA"], reward=["1", "2", "NA"])
    assert list(log.trajectories.space.states) == ["EU", "NA"]
    assert log.account.unused == {"no reward": 1}


def loops(states, **options):
    columns = {"state": states, "action": "go", "next_state": states, "probability": 1, "reward": 0}
    return list(po.read_model(pd.DataFrame(columns), **options).states)


def test_markers_and_codes_in_a_model():
    with pytest.raises(InputError, match=r"no state in row 2.*--not-missing NA"):
        loops(["EU", "NA"])
    assert loops(["EU", "NA"], not_missing="NA") == ["EU", "NA"]
    assert loops(["0", "00", "01", "1"]) == ["0", "00", "01", "1"]
    with pytest.raises(InputError, match="--categorical state"):
        loops(["1.1", "1.10"])
    assert loops(["1.1", "1.10"], categorical="state") == ["1.1", "1.10"]


def test_codes_do_not_merge():
    assert states_of(["0", "00", "01", "1"]) == ["0", "00", "01", "1"]
    with pytest.raises(InputError, match="no column 'stat'"):
        states_of(["01"], categorical="stat")
    assert states_of(["01", "02", "10"]) == [1, 2, 10]
    assert states_of(["01", "02", "10"], categorical="state") == ["01", "02", "10"]


@pytest.mark.parametrize("twins", [["250", "250.0"], ["1.1", "1.10"], ["1e2", "100"], ["+1", "1"]])
def test_two_spellings_of_a_number_are_asked_about(twins):
    with pytest.raises(InputError, match=r"two codes or one number.*categorical=\['state'\]"):
        states_of(twins)
    assert sorted(states_of(twins, categorical=["state"])) == sorted(twins)


def test_each_column_may_have_its_own_spelling_of_a_number():
    log = read(time=range(3), state=["1", "2", "2"], next_state=["2.0", "1.0", "dead"])
    assert len(log.trajectories.space.states) == 3
    assert log.trajectories.next_states.tolist() == [1, 0, 2]


def test_rules_tell_codes_apart_too():
    codes = ["0", "00", "01", "1"]
    rewards = pd.DataFrame({"state": codes, "reward": [1, 2, 3, 4]})
    options = {"reward_table": rewards, "allowed": {"00": "b"}}
    steps = read(1, options, state=codes, action=list("abab")).trajectories
    assert dict(zip(steps.states, steps.rewards, strict=True)) == {0: 1, 1: 2, 2: 3, 3: 4}
    assert steps.space.allowed[:, 0].tolist() == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "times",
    [
        ["2020.9", "2020.10", "2020.11", "2020.12", "2021.1"],
        ["2020.09", "2020.10", "2020.11", "2020.12", "2021.01"],
        [2020.09, 2020.10, 2020.11, 2020.12, 2021.01],
        ["2020,9", "2020,10", "2020,11"],
        ["11.2020", "12.2020", "1.2021"],
        ["11:00 AM", "12:00 PM", "1:00 PM"],
        ["2020.3", "2020.4", "2021.1", "2021.2"],
        ["2020.25", "2020.5", "2020.75", "2021.0"],
        ["0.9", "1.0", "1.1", "1.2"],
        ["31DEC2023", "01JAN2024", "02jan2024", "03JAN2024"],
        ["31DEC2023:23:00:00", "01JAN2024:00:00:00", "01JAN2024:01:00:00"],
        ["NOV2023", "DEC2023", "JAN2024"],
        ["2023m9", "2023m10", "2023m11", "2023m12", "2024m1"],
        ["2022Q3", "2022Q4", "2023Q1"],
        ["Q3 2022", "Q4 2022", "Q1 2023"],
        ["2022-W51", "2022-W52", "2023-W01"],
        [f"Week {week}" for week in range(1, 13)],
        ["Day -1", "Day 0", "day 1"],
        ["Baseline", "Week 4", "Week 8"],
        ["2020.11", "2020.12", "2021.1", "2021.2"],
        ["4Q2023", "1Q2024"],
        ["2023:Q4", "2024:Q1"],
        ["Sept 3, 2024", "Oct 3, 2024"],
        ["11:30 a.m.", "1:00 p.m."],
        ["20231105T013000-0400", "20231105T010000-0500"],
        ["Sun Nov  5 01:30:00 EDT 2023", "Sun Nov  5 01:00:00 EST 2023"],
        ["05/Nov/2023:01:30:00 -0400", "05/Nov/2023:01:00:00 -0500"],
        ["2023-11-05 01:30 -0400 EDT", "2023-11-05T01:00-05:00[America/New_York]"],
        ["2023-11-05 01:30 (EDT)", "2023-11-05 01:00 (EST)"],
        ["visit-9", "visit-10", "visit-11"],
        ["1 month", "2 months", "3 months"],
        [20231231.0, 20240101.0, 20240102.0],
        ["0 days 12:00:00", "1 days 00:00:00", "1 days 12:00:00"],
        ["11/05/2023 01:00 -0400", "11/05/2023 01:30 -0400", "11/05/2023 01:00 -0500"],
        ["2023-11-05 01:00 -04:00", "2023-11-05 01:30 -04:00", "2023-11-05 01:00 -05:00"],
        ["2023-11-05T01:00:00-04", "2023-11-05T05:30:00Z", "2023-11-05T11:30:00+05:30"],
        ["5 Nov 2023 1:00 AM EDT", "5 Nov 2023 1:30 AM EDT", "5 Nov 2023 1:00 AM EST"],
        ["2023-10-29 01:00:00 BST", "2023-10-29 01:30:00 BST", "2023-10-29 01:00:00 GMT"],
        ["2023-10-29 01:00 IST", "2023-10-29 01:30 IST", "2023-10-29 02:00 IST"],
        ["5/11/2023 11:30 PM", "6/11/2023 12:00 AM", "6/11/2023 12:30 AM"],
    ],
    ids=lambda times: str(times[0]),
)
def test_times_are_in_order_and_a_step_apart(times):
    options = {"date_order": "dmy"} if "PM" in str(times[0]) else {}
    assert in_order(times, **options) == [(at, at + 1) for at in range(len(times) - 1)]


def test_a_missed_month_shows_in_any_spelling():
    for times in (
        ["2020.9", "2020.10", "2020.11", "2021.1"],
        ["2020m9", "2020m10", "2020m11", "2021m1"],
    ):
        assert in_order(times) == [(0, 1), (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["1.9", "1.10", "1.11"], "could be a decimal"),
        (["1.99", "1.100"], "could be a decimal"),
        (["31.01", "01.02"], "could be a decimal"),
        (["1", "2", "soon"], r"cannot be read in row 1 \('soon'\)"),
        ([2020.9, 2020.10, 2020.11], "could be a decimal"),
        ([2020.8, 2020.9, 2020.10], "could be a decimal"),
        ([2020.4, 2020.7, 2020.10, 2021.1], "could be a decimal"),
        (["2023-01-01 01:00 IST", "2023-01-01 02:00 CST"], "zone is .* ambiguous"),
        (["2023-01-01 01:00 -0500", "2023-01-01 02:00"], "zone is lacking"),
        (["24-01-31", "24-02-01"], "may start with the year"),
        (["Visit 1.9", "Visit 1.10"], "could be a decimal"),
        (["T-2", "T-1"], "cannot be read"),
        (["3 days pre", "2 days pre"], "cannot be read"),
        (["Baseline", "Week 0"], "cannot be read"),
        (["Week 1", "Day 9"], "cannot be read"),
        (["2 days ago", "1 day ago"], "cannot be read"),
        (["2023-02-28", "2023-02-30"], r"cannot be read in row 1 \('2023-02-30'\)"),
    ],
)
def test_times_of_unclear_order_are_refused(times, message):
    with pytest.raises(InputError, match=message):
        in_order(times)


def test_a_short_year_may_come_first():
    assert in_order(["24-01-31", "24-02-01", "24-02-02"], date_order="ymd") == [(0, 1), (1, 2)]


EPISODES = pd.DataFrame(
    {"state": ["new", "old", "old", "old"] * 300, "action": "a", "reward": [0, 1, 1, 1] * 300}
)
CUTS = [False, False, False, True] * 300


@pytest.mark.parametrize(
    "columns",
    [
        {"time": range(1200), "truncated": CUTS},
        {"time": [0, 1, 2, 3] * 300, "truncated": CUTS},
        {"timeouts": CUTS, "terminals": False},
        {"truncated": CUTS, "next_state": "old"},
    ],
    ids=",".join,
)
def test_a_time_out_ends_an_episode_but_not_its_value(columns):
    fit = po.fit(EPISODES.assign(**columns), po.Discounted(0.9), draws=0)
    assert fit.current.estimate == pytest.approx(9)


def test_terminals_end_the_value_too():
    steps = read_log(EPISODES.assign(terminals=CUTS), Reading()).trajectories
    assert steps.terminated.tolist() == CUTS
    assert steps.starts.tolist() == [0] * 300


def test_a_row_after_a_time_out_may_show_where_it_led():
    cuts, actions = [True, False, False, False], ["a", None, "a", "a"]
    log = read(time=range(4), state=list("wxyz"), action=actions, truncated=cuts)
    steps = log.trajectories
    assert (steps.next_states.tolist(), steps.starts.tolist()) == ([1, 3], [0, 2])


def stratified(seed, rows=4000, chances=(0.1, 0.9)):
    rng = np.random.default_rng(seed)
    stratum = rng.integers(2, size=rows)
    chance = np.take(chances, stratum)
    action = (rng.random(rows) < chance).astype(int)
    reward = 2 * stratum - 0.2 * action + rng.normal(0, 0.1, rows)
    own = np.where(action, chance, 1 - chance)
    return pd.DataFrame({"action": action, "reward": reward, "of_one": chance, "own": own})


@pytest.mark.parametrize("chances", [(0.1, 0.9), (0.4, 0.6), (0.6, 0.6), (0.2, 0.3), (0.8, 0.95)])
def test_the_probability_of_one_action_is_not_taken_for_that_of_each(chances):
    log = stratified(0, chances=chances)
    with pytest.raises(InputError, match="--probability-of 1 "):
        read_log(log, Reading(probability="of_one"), 1)
    steps = read_log(log, Reading(probability="of_one", probability_of="1"), 1).trajectories
    assert np.sort(steps.probabilities) == pytest.approx(np.sort(log.own))
    with pytest.raises(InputError, match="does not fit the actions"):
        read_log(log, Reading(probability="of_one", probability_of=0), 1)


def test_with_the_right_probabilities_the_right_action_is_learned():
    fit = po.fit(stratified(1, 40_000), po.Horizon(1), probability="of_one", probability_of=1)
    assert list(fit.policy.values()) == [{0: 1}]


@pytest.mark.parametrize("seed", range(12))
def test_true_probabilities_are_accepted(seed):
    """Of many shapes: rare actions, actions that are not possible, few rows and rounded numbers."""
    rng = np.random.default_rng(seed)
    arms, rows = rng.integers(2, 6), rng.choice([30, 500, 30_000])
    strata = rng.dirichlet(np.full(arms, rng.choice([0.2, 5])), 4)
    strata[0] = np.eye(arms)[0]
    chances = strata[rng.integers(4, size=rows)]
    action = (rng.random((rows, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
    logged = [float(f"{chance:.2g}") for chance in chances[np.arange(rows), action]]
    assert read(1, {"probability": "p"}, action=action, p=logged).trajectories.size == rows


def test_subjects_who_keep_their_action_count_once():
    action = np.repeat([1, 1, 1, 1, 1, 0], 200)
    columns = {"subject": np.arange(6).repeat(200), "time": range(1200), "state": "x", "p": 0.5}
    assert read(0, {"probability": "p"}, action=action, **columns).trajectories.size == 1194


def test_rows_of_one_step_need_no_state():
    assert len(read(1, action=["a", "b"]).trajectories.space.states) == 1
    with pytest.raises(InputError, match="no column 'state'"):
        read(time=[1, 2])


NAMES = [f"person {at}" for at in range(60)]


@pytest.mark.parametrize("role", ["state", "action"])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"id": NAMES}, {}),
        ({"id": range(60)}, {}),
        ({"id": NAMES[:15] * 40}, {}),
        ({"id": (NAMES[:58] + NAMES[:2]) * 9, "subject": list(range(60)) * 9}, {}),
        ({"id": NAMES[:5] * 12, "time": range(60)}, {"subject": "id"}),
        ({"id": NAMES[:12] * 5, "time": range(60), "subject": list(range(12)) * 5}, {}),
    ],
)
def test_identifiers_are_no_states_or_actions(role, columns, options):
    with pytest.raises(InputError, match=r"^id .*identifie") as refusal:
        read(1, options | {role: "id"}, **columns)
    assert "person" not in str(refusal.value)


def test_subjects_show_by_having_one_row_at_each_time():
    visits = {"state": NAMES * 10, "time": np.arange(10).repeat(60)}
    with pytest.raises(InputError, match="identifies the subjects"):
        read(1, **visits)
    assert len(read(1, {"states": NAMES}, **visits).trajectories.space.states) == 60


def test_numbered_subjects_are_no_covariate():
    log = pd.DataFrame({"patient_id": np.arange(300).repeat(3), "action": "a", "reward": 1})
    with pytest.raises(InputError, match="patient_id identifies the subjects"):
        po.fit(log, po.Horizon(1), state="patient_id")
