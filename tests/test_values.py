import pickle
from dataclasses import FrozenInstanceError
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerkit.annotations import Annotations
from workerkit.durations import delay_until, seconds, spell
from workerkit.outcomes import Accept, Discard, Requeue, Retry
from workerkit.text import printable, redact, shorten, suggest

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("written", "expected"),
    [(30, 30), ("1.5", 1.5), ("9ms", 0.009), (" 1H 30 m ", 5400), (timedelta(days=2), 172_800)],
)
def test_durations(written, expected):
    assert seconds(written) == expected


@pytest.mark.parametrize(
    "written", [True, None, -1, "-1s", "", "1h30", "1,5s", "5 min", float("nan"), float("inf")]
)
def test_bad_durations(written):
    with pytest.raises(ValueError, match="duration"):
        seconds(written)


@seeded
@given(st.integers(0, 10**11))
def test_a_spelt_duration_reads_back(milliseconds):
    assert seconds(spell(milliseconds / 1000)) == pytest.approx(milliseconds / 1000, rel=1e-14)


def test_a_duration_that_overflows_is_refused():
    with pytest.raises(ValueError, match="finite"):
        seconds(("9" * 308 + "s") * 2)


def test_delay_until():
    moment = datetime.fromtimestamp(100, UTC)
    assert (delay_until(moment, 40), delay_until(moment, 140)) == (60, 0)


def test_annotations_are_copied_and_found_under_either_spelling():
    given = {"note": [1], "x-opt-other": ("a",)}
    annotations = Annotations.checked(given)
    given["note"].append(2)
    assert annotations["note"] == annotations["x-opt-note"] == [1]
    assert annotations["other"] == ["a"]
    assert "missing" not in annotations


def test_a_merge_keeps_the_newest():
    big = "x" * 12_000
    old = Annotations.checked({"a": big, "b": big})
    merged = old.merged(Annotations.checked({"a": big + "!", "c": big}))
    assert dict(merged) == {"x-opt-a": big + "!", "x-opt-c": big}


def test_a_merge_takes_whatever_a_broker_held():
    foreign = Annotations({"x-opt-a": "\ud800", "x-opt-b": {b"key": b"\xff"}})
    assert len(foreign.merged(Annotations.checked({"c": 1}))) == 3


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({"x-death": 1}, "reserved"),
        ({"delivery-time": 1}, "reserved"),
        ({1: 1}, "ASCII"),
        ({"a": b""}, "cannot store"),
        ({"a": 2**63}, "cannot store"),
        ({"a": [float("nan")]}, "cannot store"),
        ({"a": {"\ud800": 1}}, "not valid Unicode"),
        ({"a": "é" * 17_000}, "32 KiB"),
        (["a"], "must be a mapping"),
    ],
)
def test_bad_annotations_are_refused_when_the_outcome_is_built(annotations, expected):
    for kind in (Discard, Requeue, Retry):
        with pytest.raises(ValueError, match=expected):
            kind(annotations=annotations)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"after": -1}, "not negative"),
        ({"after": "46d"}, "45 days"),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"after": 1, "at": datetime(2030, 1, 1, tzinfo=UTC)}, "not both"),
    ],
)
def test_bad_retries(arguments, expected):
    with pytest.raises(ValueError, match=expected):
        Retry(**arguments)


def test_outcomes_are_immutable_values():
    retry = Retry("1m", annotations={"a": [1]})
    assert len({retry, Retry(60, annotations={"x-opt-a": [1]}), Accept(), Accept()}) == 2
    assert pickle.loads(pickle.dumps(retry)) == retry
    with pytest.raises(FrozenInstanceError):
        retry.after = 1


def test_printable():
    assert printable("é\x1b[0m\n\u202e\ud800") == "é\\x1b[0m\\n\\u202e\\ud800"
    assert printable("a\nb\r", keep="\n") == "a\nb\\r"


@seeded
@given(st.text(max_size=30), st.integers(0, 20))
def test_shorten_keeps_to_its_limit(text, limit):
    short = shorten(text, limit)
    assert short == text if len(text) <= limit else len(short) <= limit


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://user:p@ss/w:rd@host/v", "amqp://user:***@host/v"),
        ("redis://:secret@host:6379", "redis://:***@host:6379"),
        ("redis://secret@host:6379", "redis://***@host:6379"),
        ("redis://host?db=1&password=se@cret", "redis://host?db=1&password=***"),
        ("user:secret@host", "user:***@host"),
        ("sqlite:///C:/me@home/q.db", "sqlite:///C:/me@home/q.db"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_suggest():
    assert suggest("TIMOUT", ["size", "timeout"]) == "; did you mean 'timeout'?"
    assert suggest("zzz", ["size", "timeout"]) == ""
