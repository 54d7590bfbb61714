"""Backoff curves: tenacity's waits, behind one file. No delay passes 45 days."""

import random
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

from tenacity import RetryCallState, wait_chain, wait_exponential, wait_fixed, wait_incrementing
from tenacity.wait import wait_base

from workerkit.config.models import Backoff
from workerkit.durations import MAX_DELAY, spell

_TIMETABLE_ROWS = 30


class Step(NamedTuple):
    """`attempt` runs `delay` seconds after the one before failed, and `total` after the first."""

    attempt: int
    delay: float
    total: float


class Curve:
    def __init__(self, backoff: Backoff) -> None:
        self._backoff = backoff
        self._cap = MAX_DELAY if backoff.max is None else backoff.max
        self._wait = _wait(backoff, self._cap)
        self.base = lru_cache(256)(self._base)  # asking tenacity costs more than a quick handler

    def _base(self, failures: int) -> float:
        """The delay after this many failures (1 or more), without jitter."""
        state = RetryCallState(None, None, (), {})  # type: ignore[arg-type]
        state.attempt_number = failures
        return min(self._wait(state), self._cap)

    def delay(self, failures: int) -> float:
        return min(self.base(failures) * (1 + self._backoff.jitter * random.random()), MAX_DELAY)

    def timetable(self, max_attempts: int) -> list[Step]:
        """Every retry; of a long run, the first ones and the last."""
        retries = range(1, max_attempts)
        shown = [*retries[:-1][: _TIMETABLE_ROWS - 1], *retries[-1:]]
        return [Step(count + 1, self.base(count), self._total(count)) for count in shown]

    def _total(self, retries: int) -> float:
        """The sum of the first delays: those still changing, and then the level rest."""
        backoff, last = self._backoff, self.base(retries)
        if backoff.kind == "schedule":
            changing = min(retries, len(backoff.delays))
            head = sum(min(delay, self._cap) for delay in backoff.delays[:changing])
        else:
            changing = bisect_left(range(1, retries), last, key=self.base)
            if backoff.kind == "exponential" and changing:
                head = backoff.initial * (backoff.factor**changing - 1) / (backoff.factor - 1)
            else:
                head = backoff.initial * changing * (changing + 1) / 2
        return head + (retries - changing) * last

    def __str__(self) -> str:
        backoff = self._backoff
        text = {
            "fixed": spell(backoff.initial),
            "linear": f"{spell(backoff.initial)} more each time",
            "exponential": f"{spell(backoff.initial)} growing {backoff.factor:g}x",
            "schedule": " then ".join(map(spell, backoff.delays)),
        }[backoff.kind]
        text += "" if backoff.max is None else f" up to {spell(backoff.max)}"
        return text + (f" with {backoff.jitter:.0%} jitter" if backoff.jitter else "")


def _wait(backoff: Backoff, cap: float) -> wait_base:
    match backoff.kind:
        case "schedule":
            return wait_chain(*map(wait_fixed, backoff.delays))
        case "linear":
            return wait_incrementing(backoff.initial, backoff.initial, cap)
        # tenacity answers an overflow with the cap, which is wrong for a curve that stays at 0.
        case "exponential" if backoff.initial:
            return wait_exponential(backoff.initial, cap, backoff.factor)
    return wait_fixed(backoff.initial)
