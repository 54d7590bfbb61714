"""One queue's keys, and the running of scripts and commands on the node that has them."""

import asyncio
import hashlib
import math
import re
from functools import cache
from importlib.resources import files
from typing import Any

from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, NoScriptError, RedisError, TryAgainError

from workerkit.backends.redis.connection import Command, Connection
from workerkit.backends.redis.nodes import Nodes, checked
from workerkit.backends.seam import Outgoing
from workerkit.config.models import QueueSettings, Replicas
from workerkit.errors import BrokerError, ConfigError, ErrorKind

# In the order of lua/queue.lua.
_QUEUE_KEYS = ("meta", "delayed", "large", "bell")
_GROUP_KEYS = ("control", "entries", "states", "due", "leases", "holders", "alone", "dead")
_HELPER_NAME = re.compile(rf"(.+?):({'|'.join(_QUEUE_KEYS)}|[^:]+:({'|'.join(_GROUP_KEYS)}))")
_HASH_TAG = re.compile(r"[^{]*\{([^}]+)\}")
_FENCED = dict.fromkeys(("settle", "renew", "mark_alone"), ("queue", "group", "fence"))
_PREAMBLES = {"send": ("queue",), **_FENCED}
_REDIRECTS = 200
_MIGRATION_PAUSE = 0.05
_CENTURY = 100 * 365 * 86400


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, _CENTURY) * 1000)


def key_prefix(queue: str) -> str:
    """The start of a helper key, which puts it in the stream's Cluster slot."""
    tag = _HASH_TAG.match(queue)
    return f"{{{tag[1]}}}{queue}:" if tag else f"{{{queue}}}:"


def _owner_of(key: str) -> str | None:
    """The queue that has a helper key of this name, if any could."""
    if not (helper := _HELPER_NAME.fullmatch(key)):
        return None
    start = helper[1]
    queues = start[1:-1], start.partition("}")[2]
    return next((queue for queue in queues if queue and key_prefix(queue) == f"{start}:"), None)


@cache
def _script(name: str) -> tuple[str, str]:
    """The whole source and its SHA-1."""
    parts = *_PREAMBLES.get(name, ("queue", "group")), name
    folder = files(__package__) / "lua"
    source = "\n".join((folder / f"{part}.lua").read_text("utf-8") for part in parts)
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Store:
    def __init__(self, nodes: Nodes, queue: str, settings: QueueSettings) -> None:
        self.nodes = nodes
        self.queue = queue
        self.settings = settings.redis
        self.visibility = settings.visibility
        self.group = self.settings.group
        self.start = "$" if self.settings.start == "new" else "0"
        self.slot = key_slot(queue.encode())
        prefix = key_prefix(queue)
        if nodes.is_cluster and key_slot(prefix.encode()) != self.slot:
            raise ConfigError(
                f"queue {queue!r} cannot be used on a Redis Cluster: a '}}' in its name must "
                "close a hash tag, as in '{shop}.orders'"
            )
        if owner := _owner_of(queue):
            raise ConfigError(
                f"queue {queue!r} cannot be used on Redis: queue {owner!r} has a key of that name"
            )
        self.bell = f"{prefix}bell"
        shared = [queue, *(prefix + key for key in _QUEUE_KEYS)]
        # Without a colon, a group cannot pass for the end of another queue's name.
        group = self.group.replace("%", "%25").replace(":", "%3A")
        own = [f"{prefix}{group}:{key}" for key in _GROUP_KEYS]
        self._send_keys = (len(shared), *(key.encode() for key in shared))
        self._all_keys = (len(shared + own), *(key.encode() for key in shared + own))

    def consumer_name(self, role: str, owner: str, lease: float, era: int = 0) -> str:
        """See lua/group.lua."""
        return f"workerkit:{role}:{owner}:{milliseconds(lease)}:{era}"

    async def send(self, arguments: Command, outgoing: Outgoing) -> None:
        await self._run("send", self._send_keys + arguments, self.settings.replicas, outgoing)

    async def run(
        self, script: str, consumer: str | None, *arguments: Any, replicate: bool = False
    ) -> Any:
        consumer = consumer or self.consumer_name("operator", "0", self.visibility)
        command = (*self._all_keys, self.group, consumer, *arguments)
        return await self._run(script, command, self.settings.replicas if replicate else None)

    async def ask(self, *command: Any) -> Any:
        """Run a plain command on the queue's node, following no redirection."""
        connection = await self.nodes.lane(self.slot)
        return checked(await connection.ask(command), connection, self.queue)

    async def _run(
        self,
        script: str,
        arguments: Command,
        replicas: Replicas | None,
        outgoing: Outgoing | None = None,
    ) -> Any:
        source, sha = _script(script)
        for _ in range(_REDIRECTS):
            # WAIT blocks its connection, so the calls that need it have a lane to themselves.
            block = replicas.timeout if replicas else 0.0
            connection = await self.nodes.lane(self.slot, replicas, block)
            head = ("EVALSHA", sha) if script in connection.scripts else ("EVAL", source)
            connection.scripts.add(script)
            if outgoing:
                outgoing.maybe_sent = True
            answer = connection.ask(head + arguments)
            position = connection.sent
            reply = await answer
            if not isinstance(reply, RedisError):
                break
            if outgoing:
                outgoing.maybe_sent = False
            if not await self._prepare_to_repeat(reply, connection, script):
                break
        result = checked(reply, connection, self.queue)
        if replicas:
            await self._wait_for(replicas, connection, position)
        return result

    async def _prepare_to_repeat(
        self, reply: RedisError, connection: Connection, script: str
    ) -> bool:
        if isinstance(reply, NoScriptError):
            connection.scripts.discard(script)
        elif isinstance(reply, MovedError):
            self.nodes.moved(self.slot, reply, connection.address)
        elif isinstance(reply, AskError | TryAgainError):
            # Some of a script's keys never exist, so neither node runs it while the slot moves.
            await asyncio.sleep(_MIGRATION_PAUSE)
        else:
            return False
        return True

    async def _wait_for(self, replicas: Replicas, connection: Connection, position: int) -> None:
        reply = await connection.replicated(
            position, replicas.count, milliseconds(replicas.timeout)
        )
        answered = checked(reply, connection, self.queue)
        if answered < replicas.count:
            raise BrokerError(
                f"Redis at {connection.address} made the change to queue {self.queue!r}, but only "
                f"{answered} of {replicas.count} replicas confirmed it in {replicas.timeout:g} s",
                ErrorKind.NOT_REPLICATED,
                subject=self.queue,
            )
