"""Real brokers for the tests: named by an environment variable, or started here on loopback."""

import os
import shutil
import socket
import time
from dataclasses import dataclass

import pytest


@dataclass
class Broker:
    """What a test needs to reach one backend. Tests share brokers, so each uses its own queues."""

    name: str
    url: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def missing(what):
    """Skip loudly on a laptop; fail in CI, where a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"NOT TESTED: needs {what}")


def program(name):
    return shutil.which(name) or missing(f"{name} on PATH")


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result
