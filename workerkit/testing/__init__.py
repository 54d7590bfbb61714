"""Test an app with no broker and no waiting. `workerkit.testing.conformance` tests backends."""

from workerkit.testing.harnesses import AsyncHarness, Harness, harness
from workerkit.testing.records import Published, Settled
from workerkit.testing.stage import NeverAtRest

__all__ = ["AsyncHarness", "Harness", "NeverAtRest", "Published", "Settled", "harness"]
