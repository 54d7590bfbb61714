"""Every setting, with its default, range and meaning. Validation and the docs both read these."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from workerkit.config.fields import (
    AnyCase,
    Delay,
    OneOrMany,
    PositiveSeconds,
    QueueName,
    Seconds,
    Size,
    Timeout,
)
from workerkit.errors import ConfigError
from workerkit.text import redact

MIB = 1024 * 1024


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )


class TLSSettings(Table):
    ca: Path | None = None
    """Certificates to trust in place of the system's."""
    cert: Path | None = None
    """The client's certificate."""
    key: Path | None = None
    """The client's private key, unless `cert` holds it."""


class WorkerSettings(Table):
    processes: int = Field(default=1, ge=1, le=1024)
    """Worker processes under the supervisor."""
    shutdown_timeout: Seconds = 25.0
    """How long running handlers get to finish at shutdown."""
    health: str | None = None
    """The `host:port` that serves `/livez` and `/readyz`."""
    max_memory: Size | None = None
    """Replace a process whose resident memory passes this."""
    max_messages: int | None = Field(default=None, ge=1)
    """Replace a process once it has settled this many messages."""


class Backoff(Table):
    kind: Annotated[Literal["fixed", "linear", "exponential", "schedule"], AnyCase] = "exponential"
    """The shape of the curve."""
    initial: Delay = 1.0
    """The first delay, and the step of `linear`."""
    max: Delay | None = None
    """The longest delay before jitter."""
    factor: float = Field(default=2.0, ge=1, allow_inf_nan=False)
    """What `exponential` multiplies by."""
    delays: tuple[Delay, ...] = ()
    """The delays of `schedule`; the last repeats."""
    jitter: float = Field(default=0.0, ge=0, le=1)
    """Up to this fraction of the delay is added at random."""


class Rule(Table):
    raises: Annotated[tuple[str, ...], OneOrMany] = ()
    """Exception classes, as import paths or built-in names; subclasses match too."""
    returns: Any = None
    """A returned value, or a list of them."""
    when: dict[str, Any] = {}
    """Attribute or key paths, each to a value, a list of values, or `{ min, max }`."""
    outcome: Annotated[Literal["accept", "discard", "requeue", "retry"], AnyCase]
    """What becomes of the message."""
    max_attempts: int | None = Field(default=None, ge=1)
    """In place of the policy's."""
    backoff: Backoff | None = None
    """In place of the policy's."""
    failed: bool | None = None
    """Whether it spends an attempt; true for `retry` and for any `raises` rule."""
    reason: str = ""
    """Recorded on the dead letter."""
    annotations: dict[str, Any] = {}
    """Added to the message."""
    delay_from: str | None = None
    """A path to the delay: seconds, a timedelta, a datetime or an HTTP date."""
    max_delay: Delay = 3600.0
    """The cap on `delay_from`."""


class PolicySettings(Table):
    """A named policy takes the keys that it does not set from `default`."""

    max_attempts: int = Field(default=20, ge=1)
    """Runs before a failing message is dead-lettered, the first included."""
    max_crashes: int = Field(default=3, ge=1)
    """Deaths of its process, while it ran alone, before a message is dead-lettered."""
    backoff: Backoff = Field(default_factory=lambda: Backoff(max=600.0, jitter=0.2))
    """The delay before each retry."""
    rules: tuple[Rule, ...] = ()
    """Tried in order, before those of `default`; the first match wins."""


class BreakerSettings(Table):
    failures: int = Field(default=20, ge=1)
    """Failed calls in a row that pause the queue."""
    cooldown: PositiveSeconds = 30.0
    """The pause before one message is tried."""


class SequenceSettings(Table):
    header: str = Field(default="seq", min_length=1)
    """The header with the sequence number."""
    key: str | None = None
    """The header whose every value has a sequence of its own."""
    recap_timeout: PositiveSeconds = 10.0
    """How long to wait for a recap before asking again."""


class Replicas(Table):
    count: int = Field(default=1, ge=1)
    """Replicas that must have each publish and settlement."""
    timeout: PositiveSeconds = 1.0
    """How long to wait for them."""


class RedisSettings(Table):
    group: QueueName = "workerkit"
    """The consumer group; another group is another subscriber."""
    start: Annotated[Literal["oldest", "new"], AnyCase] = "oldest"
    """Where a new group starts to read."""
    body_field: str = Field(default="body", min_length=1)
    """The stream field that holds the body."""
    trim: bool | None = None
    """Delete entries that every group has settled; unset, only in streams that workerkit made."""
    replicas: Replicas | None = None
    """Wait for replicas before confirming."""


class Binding(Table):
    exchange: str = Field(min_length=1)
    """The exchange to bind to."""
    key: str = ""
    """The binding key."""


class RabbitMQSettings(Table):
    declare: bool = True
    """Whether workerkit may create queues, exchanges and bindings."""
    bindings: tuple[Binding, ...] = ()
    """Exchanges that feed the queue."""
    dead_queue: str | None = None
    """The queue for dead letters; `NAME.dead` if unset."""
    dead_letter: Annotated[Literal["workerkit", "broker"], AnyCase] = "workerkit"
    """`broker` leaves discards to an existing queue's own dead-letter exchange."""
    consumer_timeout: PositiveSeconds = 1800.0
    """The broker's consumer timeout, which no message may be held past."""


class QueueSettings(Table):
    policy: str = "default"
    """The policy that decides outcomes."""
    concurrency: int = Field(default=16, ge=1, le=100_000)
    """Handler calls running at once, per process."""
    prefetch: int = Field(default=1000, ge=1)
    """The most messages held unsettled; raised to what `concurrency` or a batch needs."""
    prefetch_bytes: Size = 64 * MIB
    """The same by size, as near as the broker allows."""
    timeout: Timeout = 600.0
    """The limit on one handler call; `false` for none."""
    visibility: PositiveSeconds = 30.0
    """The lease, renewed for as long as a worker holds the message."""
    size: int = Field(default=100, ge=1)
    """The most messages in a batch."""
    wait: Seconds = 0.05
    """How long a batch waits to fill."""
    breaker: BreakerSettings | None = None
    """Pause the queue while its handler keeps failing."""
    sequence: SequenceSettings | None = None
    """Handle messages in the order of their numbers, and detect gaps."""
    redis: RedisSettings = Field(default_factory=RedisSettings)
    """Read on Redis only."""
    rabbitmq: RabbitMQSettings = Field(default_factory=RabbitMQSettings)
    """Read on RabbitMQ only."""


class Settings(Table):
    url: Annotated[tuple[str, ...], OneOrMany] = Field(default=(), repr=False)
    """The broker, or a list of its nodes to fail over between."""
    password: SecretStr | None = None
    """In place of a password in the URL."""
    sentinel_password: SecretStr | None = None
    """The password of the Redis Sentinels."""
    tls: TLSSettings = Field(default_factory=TLSSettings)
    """Certificates for `rediss://` and `amqps://`."""
    app: str | None = None
    """The app that a bare `workerkit run` starts, as `module:name`."""
    max_message_size: Size = 15 * MIB
    """The largest body that can be published."""
    worker: WorkerSettings = Field(default_factory=WorkerSettings)
    """How `workerkit run` runs."""
    queues: dict[QueueName, QueueSettings] = {}
    """Settings by queue name."""
    policies: dict[str, PolicySettings] = {}
    """Policies by name."""

    @model_validator(mode="after")
    def _one_kind_of_broker(self) -> Self:
        if len({url.partition("://")[0].lower() for url in self.url}) > 1:
            raise ValueError("every node in `url` must have the same scheme")
        return self

    @property
    def scheme(self) -> str:
        if not self.url:
            raise ConfigError(
                "no broker is set: add a line such as\n"
                '    url = "sqlite:///workerkit.db"\n'
                "to workerkit.toml, set WORKERKIT_URL, or pass App(url=...)"
            )
        return self.url[0].partition("://")[0].lower()

    @property
    def broker(self) -> str:
        """The URL as it may be shown."""
        return ", ".join(map(redact, self.url))

    def queue(self, name: str) -> QueueSettings:
        return self.queues.get(name) or QueueSettings()
