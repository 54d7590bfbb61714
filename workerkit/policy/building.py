"""Builds policies from settings, refusing at start-up what could never work."""

import builtins
import importlib
import pkgutil
import sys
from typing import Any

from workerkit import errors
from workerkit.clock import Clock
from workerkit.config import Loaded
from workerkit.config.models import PolicySettings, Rule
from workerkit.outcomes import Accept, Discard, Outcome, Requeue, Retry
from workerkit.policy.backoff import Curve
from workerkit.policy.deciding import Policy
from workerkit.policy.failures import summarize
from workerkit.policy.rules import ReadyRule
from workerkit.text import suggest


def build_policies(loaded: Loaded, clock: Clock) -> dict[str, Policy]:
    """Every policy by name, "default" among them. Imports the modules that rules name."""
    written = {"default": PolicySettings(), **loaded.settings.policies}
    rules = {name: _ready_rules(loaded, name, policy) for name, policy in written.items()}
    policies = {}
    for name, policy in written.items():
        own = {key: getattr(policy, key) for key in policy.model_fields_set}
        inherited = [] if name == "default" else rules["default"]
        settings = written["default"].model_copy(update=own)
        policies[name] = Policy(name, settings, rules[name] + inherited, clock)
    return policies


def _ready_rules(loaded: Loaded, name: str, policy: PolicySettings) -> list[ReadyRule]:
    ready: list[ReadyRule] = []
    for index, rule in enumerate(policy.rules):
        key = ("policies", name, "rules", index)
        try:
            classes = tuple(map(_exception_class, rule.raises))
        except ValueError as error:
            raise loaded.error((*key, "raises"), str(error)) from None
        try:
            outcome = _outcome(rule)
        except ValueError as error:
            raise loaded.error((*key, "annotations"), str(error)) from None
        new = ReadyRule(rule, name, classes, outcome, Curve(rule.backoff) if rule.backoff else None)
        if new.shadowed_by(ready):
            last = next(at for at in range(1, index + 1) if new.shadowed_by(ready[:at]))
            raise loaded.error(
                key, f"can never match, since the first match wins: move it above rule {last}"
            )
        ready.append(new)
    return ready


def _outcome(rule: Rule) -> Outcome:
    if rule.outcome == "accept":
        return Accept()
    if rule.outcome == "discard":
        return Discard(rule.reason, annotations=rule.annotations)
    kind = Requeue if rule.outcome == "requeue" else Retry
    return kind(annotations=rule.annotations, failed=rule.spends_attempt)


def _exception_class(path: str) -> type[BaseException]:
    """Raises ValueError, with the nearest name if there is one."""
    parts = path.strip().replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts):
        raise ValueError(
            f'expected a name such as "OSError" or "shop.errors.Declined", got {path!r}'
        )
    found: Any = builtins if len(parts) == 1 else None
    for at, part in enumerate(parts):
        inner = getattr(found, part, None) if found else None
        if inner is None and (found is None or hasattr(found, "__path__")):
            inner = _import(".".join(parts[: at + 1]))
        if inner is None:
            raise ValueError(f"unknown exception {path!r}{_hint(found, parts, at)}")
        found = inner
    if not _is_exception(found):
        raise ValueError(f"{path!r} is not an exception class")
    return found  # type: ignore[no-any-return]


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise ValueError(f"importing {module} failed: {summarize(error)}") from None


def _is_exception(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _hint(parent: Any, parts: list[str], at: int) -> str:
    """`parts[at]` was not found in `parent`, which is None for a top-level module."""
    if parent is builtins and hasattr(errors, parts[at]):
        return f"; did you mean 'workerkit.{parts[at]}'?"
    if at == len(parts) - 1:
        names = [
            name for name, value in getattr(parent, "__dict__", {}).items() if _is_exception(value)
        ]
    elif parent is None:
        names = [*sys.builtin_module_names, *(module.name for module in pkgutil.iter_modules())]
    else:
        names = [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    nearest = suggest(parts[at], names, cutoff=0.7)
    if parent is builtins:
        return nearest or "; one that is not built in needs its import path"
    missing = f"{'.'.join(parts[:at])} has no" if at else "there is no module"
    return f": {missing} {parts[at]!r}{nearest}"
