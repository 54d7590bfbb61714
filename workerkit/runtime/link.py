"""Whether a subscription is attached to its broker, and the hooks and log lines that say so."""

import logging

from workerkit.errors import BrokerError, ErrorKind
from workerkit.events import ErrorEvent, Event, Quality, QualityEvent, Subscription
from workerkit.runtime.hooks import Hooks
from workerkit.text import printable

log = logging.getLogger("workerkit")

# Waiting does not cure these, and at start-up someone is still watching.
_FATAL_AT_START = (ErrorKind.CREDENTIALS, ErrorKind.TLS, ErrorKind.UNSUPPORTED)


class Link:
    def __init__(self, subscription: Subscription, hooks: Hooks) -> None:
        self._subscription = subscription
        self._hooks = hooks
        self.up = False
        self.created = False
        self._greeted = False
        self._last_reported: ErrorKind | None = None

    def attached(self) -> None:
        was_up, self.up = self.up, True
        if not self.created:
            self.created = True
            self._hooks.post("on_create", Event(self._subscription))
        elif not was_up:
            log.info("%s: attached again", self._subscription.queue)
            self._post_quality(self._subscription.quality, "reconnected", "")
        self._last_reported = None

    async def greeted(self) -> None:
        """Return once `on_create` has finished, which it must before the first message."""
        if not self._greeted:
            await self._hooks.idle()
            self._greeted = True

    def failed(self, error: BrokerError) -> bool:
        """Says whether the error is one that ends the run."""
        if self.up:
            self.up = False
            self._last_reported = None
            self._post_quality(Quality.MAYBE_STALE, error.kind, str(error))
        if not self.created and error.kind in _FATAL_AT_START:
            self._post_error(error)
            return True
        self.report_once(error, "; trying again")
        return False

    def working(self) -> None:
        """Something succeeded, so the next error is news."""
        if self.up:
            self._last_reported = None

    def report_once(self, error: BrokerError, advice: str = "") -> None:
        """An outage is reported when it starts or changes its kind, not on every try."""
        if error.kind is not self._last_reported:
            self._last_reported = error.kind
            self.report(error, advice)

    def report(self, error: BrokerError, advice: str = "") -> None:
        log.error("%s: %s%s", self._subscription.queue, printable(str(error)), advice)
        self._post_error(error)

    def _post_error(self, error: BrokerError) -> None:
        event = ErrorEvent(self._subscription, error, error.kind, error.code, error.subject)
        self._hooks.post("on_error", event)

    def _post_quality(self, quality: Quality, cause: str, detail: str) -> None:
        self._hooks.post("on_quality", QualityEvent(self._subscription, quality, cause, detail))
