"""One trip to the broker with settlements, as a worker and `poll` both make it."""

from typing import NamedTuple

from workerkit.backends import Consumer
from workerkit.errors import BrokerError, ErrorKind
from workerkit.message import Message
from workerkit.runtime.telemetry import QueueTelemetry
from workerkit.settlements import Settlements


class Settled(NamedTuple):
    not_held: set[Message]
    # The settlements stand and must not be repeated, but a failover could undo them.
    unreplicated: BrokerError | None = None


async def settle(consumer: Consumer, telemetry: QueueTelemetry, batch: Settlements) -> Settled:
    """If this raises, the trip can be made again."""
    try:
        with telemetry.settle(batch):
            settled = Settled(set(await consumer.settle(batch)))
    except BrokerError as error:
        if error.kind is not ErrorKind.NOT_REPLICATED:
            raise
        settled = Settled(set(), error)
    telemetry.settled(batch.without(settled.not_held))
    return settled
