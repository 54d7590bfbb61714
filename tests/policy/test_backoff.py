from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policy.support import message, policies, policy, seeded
from workerkit.durations import MAX_DELAY

delays = st.integers(0, 10**6).map(lambda milliseconds: milliseconds / 1000)
curves = st.one_of(
    st.fixed_dictionaries(
        {"kind": st.sampled_from(["fixed", "linear"]), "initial": delays},
        optional={"max": st.floats(1000, MAX_DELAY)},
    ),
    st.fixed_dictionaries({"initial": delays, "factor": st.sampled_from([1, 1.01, 2, 1e300])}),
    st.fixed_dictionaries({"kind": st.just("schedule"), "delays": st.lists(delays, min_size=1)}),
)


def waits(backoff, *attempts):
    built = policy(backoff=backoff, max_attempts=10**9)
    return [built.raised(message(failures=attempt - 1), OSError()).delay for attempt in attempts]


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        ({"kind": "fixed", "initial": 2}, [2, 2, 2, 2]),
        ({"kind": "linear", "initial": 2}, [2, 4, 6, 20_000]),
        ({"initial": 2, "factor": 3, "max": 60}, [2, 6, 18, 60]),
        ({"initial": 2}, [2, 4, 8, MAX_DELAY]),
        ({"initial": 0}, [0, 0, 0, 0]),
        ({"kind": "schedule", "delays": [5, 1, "1m"]}, [5, 1, 60, 60]),
    ],
)
def test_curves(backoff, expected):
    assert waits(backoff, 1, 2, 3, 10_000) == expected


@seeded
@given(curves, st.floats(0, 1), st.sampled_from([1, 2, 50, 1025, 10_000]))
def test_jitter_only_adds_and_nothing_overflows(curve, jitter, attempt):
    [base], [delay] = waits(curve, attempt), waits({**curve, "jitter": jitter}, attempt)
    assert 0 <= base <= delay <= min(base * (1 + jitter), MAX_DELAY)


def test_jitter_varies():
    assert len(set(waits({"jitter": 0.2}, *[1] * 10))) > 1


@seeded
@given(curves, st.integers(1, 80))
def test_the_timetable_adds_up_the_real_delays(curve, limit):
    real = waits(curve, *range(1, limit))
    totals = list(accumulate(real))
    timetable = policy(backoff=curve, max_attempts=limit).timetable()
    assert len(timetable) == min(limit - 1, 30)
    for attempt, delay, total in timetable:
        assert (delay, total) == (real[attempt - 2], pytest.approx(totals[attempt - 2]))


def test_the_timetable_is_bounded():
    assert policies()["default"].timetable()[-1] == (20, 600, 6423)
    timetable = policy(max_attempts=10**12).timetable()
    assert (len(timetable), timetable[-1]) == (30, (10**12, 7, 7 * (10**12 - 1)))
