"""Decides what becomes of a message from what its handler did. Nothing here does I/O."""

from workerkit.policy.backoff import Step
from workerkit.policy.building import build_policies
from workerkit.policy.deciding import Policy
from workerkit.policy.failures import format_traceback, holds_input, summarize

__all__ = ["Policy", "Step", "build_policies", "format_traceback", "holds_input", "summarize"]
