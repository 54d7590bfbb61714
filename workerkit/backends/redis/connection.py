"""One socket that any number of tasks share. Redis answers in order, so replies need no labels.

hiredis packs and parses. redis-py's own connections serve one command at a time, which would
take a socket for every concurrent publish.
"""

import asyncio
import math
from collections import deque
from typing import Any, cast

import hiredis

from workerkit.backends.redis.failures import link_failure, refusal
from workerkit.backends.redis.url import Address
from workerkit.errors import BrokerError

Command = tuple[Any, ...]

# Silence is counted in ticks, not by the clock, so a blocked event loop is not taken for it.
_TICK = 2.5
_SILENCE = 15.0


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, address: Address, longest_block: float = 0.0) -> None:
        self.address = address
        self.failure: BrokerError | None = None
        self.scripts: set[str] = set()  # those that the server has been sent whole
        self.sent = 0
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader()
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._unwritten: list[bytes] = []
        self._patience = math.ceil((_SILENCE + longest_block) / _TICK)
        self._quiet_ticks = 0
        self._backlog = 0
        self._watchdog: asyncio.TimerHandle | None = None
        self._last_wait: tuple[int, asyncio.Future[Any]] | None = None

    def ask(self, command: Command) -> "asyncio.Future[Any]":
        """The reply to come. It may be an exception: Redis's refusal, or the link's failure."""
        reply = self._loop.create_future()
        if self.failure:
            reply.set_result(self.failure)
            return reply
        packed = hiredis.pack_command(command)
        if not self._replies:
            self._quiet_ticks = 0
            self._transport.write(packed)
        else:
            # Others are asking too: one write will carry all that this turn of the loop adds.
            if not self._unwritten:
                self._loop.call_soon(self._flush)
            self._unwritten.append(packed)
        self._replies.append(reply)
        self.sent += 1
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(_TICK, self._check_silence)
        return reply

    async def replicated(self, position: int, count: int, milliseconds: int) -> Any:
        """The reply to a WAIT that covers the first `position` commands. Callers share them."""
        if self._last_wait is None or self._last_wait[0] < position:
            self._last_wait = self.sent, self.ask(("WAIT", count, milliseconds))
        return await asyncio.shield(self._last_wait[1])

    def close(self, failure: BrokerError | None = None) -> None:
        if self.failure:
            return
        self.failure = failure or link_failure("it was closed", self.address)
        if hasattr(self, "_transport"):
            self._transport.abort()
        if self._watchdog:
            self._watchdog.cancel()
        self._unwritten.clear()
        while self._replies:
            self._answer(self.failure)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(link_failure(exc or "the server closed it", self.address))

    def data_received(self, data: bytes) -> None:
        self._quiet_ticks = 0
        self._reader.feed(data)
        try:
            while not self.failure and (reply := self._reader.gets()) is not False:
                if self._replies:
                    self._answer(reply)
                else:  # Redis speaks first only to turn a client away
                    self.close(refusal(reply, self.address, None))
        except hiredis.ProtocolError:
            self.close(link_failure("what answers there does not speak as Redis", self.address))

    def _answer(self, result: object) -> None:
        reply = self._replies.popleft()
        if not reply.cancelled():
            reply.set_result(result)

    def _flush(self) -> None:
        if self._unwritten and not self._transport.is_closing():
            self._transport.write(b"".join(self._unwritten))
        self._unwritten.clear()

    def _check_silence(self) -> None:
        self._watchdog = None
        if not self._replies:
            return
        backlog = self._transport.get_write_buffer_size()
        still_uploading = backlog < self._backlog
        self._backlog = backlog
        self._quiet_ticks = 0 if still_uploading else self._quiet_ticks + 1
        if self._quiet_ticks > self._patience:
            self.close(link_failure("it has stopped answering", self.address))
        else:
            self._watchdog = self._loop.call_later(_TICK, self._check_silence)
