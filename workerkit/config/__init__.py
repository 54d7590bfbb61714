"""Settings: their models, and how a file, the environment and code add up to them."""

from workerkit.config.loading import Loaded, Sources, check_decorator_arguments, load
from workerkit.config.models import QueueSettings, Settings
from workerkit.config.schema import json_schema

__all__ = [
    "Loaded",
    "QueueSettings",
    "Settings",
    "Sources",
    "check_decorator_arguments",
    "json_schema",
    "load",
]
