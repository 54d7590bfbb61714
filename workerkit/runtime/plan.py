"""What a worker will run, worked out and checked before anything connects."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from workerkit.clock import Clock
from workerkit.config import Loaded, QueueSettings, Settings
from workerkit.errors import ConfigError
from workerkit.policy import Policy
from workerkit.runtime.executor import Around, check_arounds
from workerkit.runtime.handler import Handler, Registration, name_of
from workerkit.runtime.hooks import Hook, check_hook
from workerkit.text import suggest


@dataclass
class Registry:
    """What the decorators have collected."""

    handlers: dict[str, Registration]
    hooks: list[Hook]
    arounds: list[Around]


@dataclass(frozen=True)
class QueuePlan:
    name: str
    settings: QueueSettings
    handler: Handler
    policy: Policy
    hooks: Sequence[Hook]
    arounds: Sequence[Around]
    shutdown_timeout: float
    clock: Clock

    @property
    def batch_size(self) -> int:
        # A key has one message out at a time, so a batch from a lone key would wait in vain.
        lone_key = self.settings.sequence and not self.settings.sequence.key
        return self.settings.size if self.handler.batch and not lone_key else 1


@dataclass(frozen=True)
class Plan:
    settings: Settings
    queues: Sequence[QueuePlan]
    warnings: Sequence[str]


def make_plan(
    registry: Registry,
    loaded: Loaded,
    policies: Mapping[str, Policy],
    clock: Clock,
    only: Collection[str] = (),
) -> Plan:
    """Raises ConfigError for anything that would not work. `only` picks among the queues."""
    settings, handlers = loaded.settings, registry.handlers
    if not handlers:
        raise ConfigError("the app has no handlers: decorate a function with @app.handler(QUEUE)")
    for name in only:
        if name not in handlers:
            raise ConfigError(f"the app has no handler for {name!r}{suggest(name, handlers)}")
    for hook in registry.hooks:
        check_hook(hook)
        if hook.queue is not None and hook.queue not in handlers:
            raise ConfigError(
                f"the {hook.event} hook {name_of(hook.function)} is for {hook.queue!r}, "
                f"which has no handler{suggest(hook.queue, handlers)}"
            )

    queues = []
    for name, registration in handlers.items():
        if only and name not in only:
            continue
        handler = Handler(registration)
        check_arounds(registry.arounds, handler)
        queue = settings.queue(name)
        queues.append(
            QueuePlan(
                name=name,
                settings=queue,
                handler=handler,
                policy=policies[queue.policy],
                hooks=[hook for hook in registry.hooks if hook.queue in (None, name)],
                arounds=list(registry.arounds),
                shutdown_timeout=settings.worker.shutdown_timeout,
                clock=clock,
            )
        )
    return Plan(settings, queues, _warnings(settings, handlers))


def _warnings(settings: Settings, handlers: Mapping[str, Registration]) -> list[str]:
    warnings = []
    for name, queue in settings.queues.items():
        if name not in handlers:
            warnings.append(f"no handler uses [queues.{name}]{suggest(name, handlers)}")
        elif not handlers[name].batch and queue.model_fields_set & {"size", "wait"}:
            warnings.append(f"[queues.{name}] sets `size` or `wait`, but has no batch handler")
    return warnings
