"""Gives a message that may have killed a process the whole of this one, so that blame is fair."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import anyio

from workerkit.message import Message


def is_suspect(message: Message) -> bool:
    """One lost lease is ordinary bad luck, shared by everything that a worker held."""
    return message.history.lost >= 2


class Tenant(Protocol):
    def regulate(self) -> None: ...

    async def at_rest(self) -> None: ...


class Isolation:
    """One for the process. While it is `wanted`, no queue starts a call of its own accord."""

    def __init__(self) -> None:
        self.tenants: list[Tenant] = []
        self.wanted = False
        self._turn = anyio.Lock()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._turn:
            self._want(True)
            try:
                for tenant in self.tenants:
                    await tenant.at_rest()
                yield
            finally:
                self._want(False)

    def _want(self, wanted: bool) -> None:
        self.wanted = wanted
        for tenant in self.tenants:
            tenant.regulate()
