"""The faults. Each is a context manager: it strikes, yields how long it lasts, and heals.

`victim` is a worker that has handlers running, and `chance` is seeded.
"""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import psutil

from tests.faults.journal import SKEW
from tests.faults.stage import VISIBILITY

EVERY = ("sqlite", "redis", "rabbitmq")
SERVERS = ("redis", "rabbitmq")


class Fault(NamedTuple):
    strike: Callable
    backends: tuple[str, ...]
    weight: float


FAULTS = {}


def fault(backends, weight=1.0):
    def register(function):
        FAULTS[function.__name__] = Fault(contextmanager(function), backends, weight)

    return register


def schedule(backend, count, chance, kinds=()):
    """Each kind once, as far as the count goes, and the rest by weight."""
    kinds = list(kinds) or [name for name, each in FAULTS.items() if backend in each.backends]
    chance.shuffle(kinds)
    weights = [FAULTS[kind].weight for kind in kinds]
    chosen = kinds[:count] + chance.choices(kinds, weights, k=max(0, count - len(kinds)))
    chance.shuffle(chosen)
    return chosen


def _a_while(chance):
    """As often longer than a lease as shorter."""
    return chance.uniform(0.2, 1.8) * VISIBILITY


def _proxies(stage, victim, chance):
    actors = chance.choice([[victim], [victim, stage.publisher], stage.actors])
    return [actor.proxy for actor in actors]


def _outage(victim, chance):
    """Half of the time the victim dies too, and its successor starts while the broker is down."""
    if chance.random() < 0.5:
        return _a_while(chance)
    victim.kill()
    return 1.5 + _a_while(chance)


@fault(EVERY, weight=2)
def sigkill(stage, victim, chance):
    victim.kill()
    yield 0.1


@fault(EVERY)
def sigstop(stage, victim, chance):
    process = victim.at_work
    process.suspend()
    yield _a_while(chance)
    process.resume()


@fault(SERVERS, weight=0.2)
def broker_restart(stage, victim, chance):
    stage.site.server.kill()
    yield _outage(victim, chance)
    stage.site.restart()


@fault(SERVERS, weight=2)
def cut(stage, victim, chance):
    proxies = _proxies(stage, victim, chance)
    for proxy in proxies:
        proxy.refusing = True
        proxy.cut()
    yield chance.choice([0, _a_while(chance)])
    for proxy in proxies:
        proxy.refusing = False


@fault(SERVERS)
def stall(stage, victim, chance):
    proxies, ends_in_a_cut = _proxies(stage, victim, chance), chance.random() < 0.5
    for proxy in proxies:
        proxy.flowing.clear()
    yield _a_while(chance)
    for proxy in proxies:
        if ends_in_a_cut:
            proxy.cut()
        proxy.flowing.set()


@fault(SERVERS)
def half_open(stage, victim, chance):
    """Never healed: the side that is left has to notice, while later faults go on."""
    victim.proxy.cut([chance.choice(["client", "server"])])
    yield 0.2


@fault(SERVERS)
def wrong_clock(stage, victim, chance):
    """For the rest of the process's life. Not on SQLite, whose only clock is its processes'."""
    victim.journal.gauges[SKEW] = chance.choice([-1, 1]) * chance.choice([5, 3600, 400 * 86400])
    yield 0.5


@fault(("redis",))
def script_flush(stage, victim, chance):
    stage.site.ask("SCRIPT FLUSH")
    yield 0.2


@fault(("redis",))
def out_of_memory(stage, victim, chance):
    stage.site.ask("CONFIG SET", "maxmemory", 1)
    yield _outage(victim, chance)
    stage.site.ask("CONFIG SET", "maxmemory", 0)


@fault(("rabbitmq",))
def alarm(stage, victim, chance):
    stage.site.set_alarm(True)
    yield _outage(victim, chance)
    stage.site.set_alarm(False)


@fault(("sqlite",))
def locked_file(stage, victim, chance):
    with stage.site.locked():
        yield 6 if chance.random() < 0.2 else _outage(victim, chance)  # a call waits for 5 s


@fault(("sqlite",) if hasattr(psutil, "RLIMIT_FSIZE") else ())
def full_file(stage, victim, chance):
    """A limit on the size of the processes' files, so that the real disk is left alone."""
    size = chance.choice([0, 1 << 16, 1 << 20])
    with ExitStack() as healing:
        for process in [actor.at_work for actor in stage.actors if actor.journal]:
            soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
            process.rlimit(psutil.RLIMIT_FSIZE, (size, hard))
            healing.callback(process.rlimit, psutil.RLIMIT_FSIZE, (soft, hard))
        yield _a_while(chance)
