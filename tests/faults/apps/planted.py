"""The harness's app on a backend with the bug that FAULTS_PLANT names, to test the checker."""

import os

from tests.faults.apps.fated import app
from tests.faults.fates import fate_of
from workerkit.backends.rabbitmq.consumer import WorkerConsumer
from workerkit.backends.redis.consumer import RedisConsumer
from workerkit.backends.sqlite import SQLiteConsumer
from workerkit.message import Cause, Death
from workerkit.settlements import Burial, Return, Settlements

__all__ = ["app"]


def loss(message, verdict):
    """Accepts without making the copy."""
    return None if isinstance(verdict, Return) else verdict


def lost_letter(message, verdict):
    return None if isinstance(verdict, Burial) else verdict


def early(message, verdict):
    return verdict._replace(delay=0) if isinstance(verdict, Return) else verdict


def innocent(message, verdict):
    return verdict or Burial(message, Death(Cause.CRASHED, "", 1, 0), message.annotations)


def overrun(message, verdict):
    if isinstance(verdict, Burial) and message.attempt == len(fate_of(int(message.body)).steps):
        history = message.history._replace(failures=message.attempt)
        return Return(message, history, message.annotations, 0)
    return verdict


def stranded(message, verdict):
    return verdict or Return(message, message.history, message.annotations, 3600)


def _plant(consumer, bug):
    settle = consumer.settle

    async def settle_wrongly(self, settlements):
        wrong = Settlements(released=settlements.released)
        verdicts = dict.fromkeys(settlements.accepted)
        verdicts |= {each.message: each for each in settlements.returned + settlements.buried}
        for message, verdict in verdicts.items():
            is_victim = bug is early or message.body.decode() == os.environ["FAULTS_VICTIM"]
            wrong.add(message, bug(message, verdict) if is_victim else verdict)
        return await settle(self, wrong)

    consumer.settle = settle_wrongly


for consumer in SQLiteConsumer, RedisConsumer, WorkerConsumer:
    _plant(consumer, globals()[os.environ["FAULTS_PLANT"]])
