"""Who takes part and what each can do. The adapters beside this run in their own environments."""

from dataclasses import dataclass

BROKERS = ("redis", "rabbitmq", "sqlite")
SERVERS = ("redis", "rabbitmq")
COMMON = ("pydantic==2.14.4", "hiredis==3.5.0", "uvloop==0.24.0; sys_platform != 'win32'")
REDIS = "redis==8.2.1"
AIO_PIKA = "aio-pika==10.2.1"
GEVENT = "gevent==26.9.0"
WORKERKIT = ("--editable", ".[redis,rabbitmq]", "opentelemetry-sdk")


@dataclass(frozen=True)
class Contender:
    name: str
    requirements: tuple[str, ...]
    brokers: tuple[str, ...]
    # The brokers on which it has: a delayed retry; a confirmed publish; a way to publish many at
    # once; a publish that any thread can call.
    retries: tuple[str, ...] = ()
    confirms: tuple[str, ...] = BROKERS
    bulk: tuple[str, ...] = ()
    blocking: tuple[str, ...] = ()
    # The keys in which it keeps messages on Redis.
    redis_keys: tuple[str, ...] = ("bench",)
    declares_queues: bool = True

    @property
    def adapter(self) -> str:
        return self.name.removesuffix("-run")

    @property
    def is_workerkit(self) -> bool:
        return self.adapter == "workerkit"


def is_peer(name: str) -> bool:
    return name not in ("workerkit", "workerkit-run", "bare")


CONTENDERS = {
    contender.name: contender
    for contender in [
        Contender("workerkit", WORKERKIT, BROKERS, retries=BROKERS, bulk=BROKERS, blocking=BROKERS),
        Contender("workerkit-run", WORKERKIT, BROKERS, retries=BROKERS, confirms=()),
        Contender(
            "ardiq",
            ("ardiq==1.2.0",),
            ("redis",),
            retries=SERVERS,
            bulk=SERVERS,
            redis_keys=("ardiq:bench:queues:*",),
        ),
        Contender(
            "celery",
            ("celery[redis]==5.7.0", REDIS, GEVENT),
            SERVERS,
            retries=SERVERS,
            blocking=SERVERS,
            redis_keys=("bench", "unacked"),
        ),
        Contender(
            "dramatiq",
            ("dramatiq[redis,rabbitmq]==2.2.1", REDIS, "pika==1.5.2", GEVENT),
            SERVERS,
            retries=SERVERS,
            blocking=SERVERS,
            redis_keys=("dramatiq:*.msgs",),
        ),
        Contender(
            "faststream",
            ("faststream[redis,rabbit]==0.7.8", REDIS, AIO_PIKA),
            SERVERS,
            bulk=SERVERS,
        ),
        Contender("huey", ("huey==3.6.1",), ("sqlite",), blocking=BROKERS),
        Contender(
            "repid",
            ("repid[redis,amqp]==2.1.4", "redis==7.4.1"),
            SERVERS,
            # Over AMQP it sends pre-settled, so the broker confirms nothing.
            confirms=("redis",),
            bulk=("redis",),
            redis_keys=("repid:*",),
            declares_queues=False,
        ),
        Contender(
            "taskiq",
            ("taskiq==0.13.0", "taskiq-redis==1.2.4", "taskiq-aio-pika==0.6.1", REDIS, AIO_PIKA),
            SERVERS,
            # Its Redis brokers ignore the delay.
            retries=("rabbitmq",),
            bulk=SERVERS,
        ),
        Contender("bare", (REDIS, "pika==1.5.2"), BROKERS, confirms=(), declares_queues=False),
    ]
}
