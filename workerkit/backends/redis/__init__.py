"""Redis and Valkey, on Streams. `lua/queue.lua` maps what is stored."""

from workerkit.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
