"""Settings: their models, and how a file, the environment and code add up to them."""

from workerkit.config.models import QueueSettings, Settings

__all__ = ["QueueSettings", "Settings"]
