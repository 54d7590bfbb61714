"""The wait before a broker is tried again."""

from tenacity import RetryCallState, Retrying, wait_exponential, wait_random

from workerkit.clock import Clock

_WAIT = wait_exponential(multiplier=0.05, max=2) + wait_random(max=0.05)
_CALM = 10.0  # a failure this long after the last one starts a new outage


class Backoff:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._state: RetryCallState | None = None
        self._failed_at = 0.0

    async def pause(self) -> None:
        now = self._clock.now()
        if self._state is None or now - self._failed_at > _CALM:
            self._state = RetryCallState(Retrying(), None, (), {})
        self._failed_at = now
        delay = _WAIT(self._state)
        self._state.prepare_for_next_attempt()
        await self._clock.sleep(delay)
