"""Pauses a queue whose handler keeps failing, so that an outage spends few attempts."""

import logging
from collections.abc import Callable

from workerkit.clock import Clock, Signal
from workerkit.config.models import BreakerSettings
from workerkit.durations import spell

log = logging.getLogger("workerkit")


class Breaker:
    def __init__(
        self, queue: str, settings: BreakerSettings, clock: Clock, changed: Callable[[], None]
    ) -> None:
        self._queue = queue
        self._settings = settings
        self._clock = clock
        self._changed = changed
        self._failures = 0
        self._opened = Signal()
        # Calls allowed at once: any number when closed, none when open, one when probing.
        self.limit: int | None = None

    def record(self, *, failed: bool) -> None:
        if self.limit == 0:
            return  # a call that began before it opened says nothing new
        self._failures = self._failures + 1 if failed else 0
        if self._failures >= self._settings.failures:
            log.warning(
                "%s: paused for %s after %d failures in a row",
                *(self._queue, spell(self._settings.cooldown), self._failures),
            )
            self._set(0)
            self._opened.notify()
        elif self.limit is not None:
            log.info("%s: the probe succeeded; resuming", self._queue)
            self._set(None)

    async def probe_forever(self) -> None:
        while True:
            await self._opened.until(lambda: self.limit == 0)
            await self._clock.sleep(self._settings.cooldown)
            self._set(1)

    def _set(self, limit: int | None) -> None:
        self.limit = limit
        self._changed()
