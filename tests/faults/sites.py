"""Each durable backend on a broker of its own, seen as an operator would see it."""

import re
import sqlite3
from contextlib import closing, contextmanager

from tests.brokers import wait_until
from tests.brokers.rabbitmq import RabbitMQServer
from tests.brokers.redis import RedisServer


class SQLiteSite:
    name = "sqlite"
    port = None

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "queues.db"
        self.url = f"sqlite:///{self.path}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def _connect(self):
        return closing(sqlite3.connect(self.path, timeout=60, isolation_level=None))

    @contextmanager
    def locked(self):
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def leftovers(self, queue):
        """Whatever the broker still has of the queue's messages, apart from dead letters."""
        tables = ("ready", "delayed", "leases", "dead", "messages")
        counts = ", ".join(f"(SELECT count(*) FROM {table})" for table in tables)
        with self._connect() as connection:
            rows = dict(zip(tables, connection.execute(f"SELECT {counts}").fetchone(), strict=True))
        rows["messages"] -= rows.pop("dead")
        return {table: count for table, count in rows.items() if count}

    def census(self, queue):
        """Numbers that must not grow however long the workers run."""
        with self._connect() as connection:
            [tables] = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        return {"tables": tables, "files": len(list(self.path.parent.iterdir()))}

    def delete_queue(self, queue):
        for path in sorted(self.path.parent.glob(f"{self.path.name}*"), reverse=True):
            path.unlink(missing_ok=True)


class _ServerSite:
    def __enter__(self):
        self.server.start()
        self.port, self.url = self.server.port, self.server.url
        return self

    def __exit__(self, *error):
        self.server.__exit__(*error)

    def url_through(self, proxy):
        return self.url.replace(f":{self.port}/", f":{proxy.port}/")


class RedisSite(_ServerSite):
    name = "redis"

    def __init__(self, folder):
        self.server = RedisServer(folder, "--appendonly", "yes", "--appendfsync", "always")

    def ask(self, *command):
        with self.server.client(decode_responses=True) as client:
            return client.execute_command(*command)

    def restart(self):
        from redis import BusyLoadingError

        def loaded():
            try:
                return self.ask("DBSIZE") >= 0
            except BusyLoadingError:
                return False

        self.server.restart()
        wait_until(loaded, "Redis to load its data")

    def leftovers(self, queue):
        sizes = {"stream": "XLEN", "hash": "HLEN", "zset": "ZCARD", "set": "SCARD"}
        found = {}
        for key in self.ask("KEYS", f"*{queue}*"):
            lasting = key.endswith((":meta", ":bell", ":control", ":dead"))
            if not lasting and (size := sizes.get(self.ask("TYPE", key))):
                found[key] = self.ask(size, key)
        found["pending"] = sum(group["pending"] for group in self.ask("XINFO GROUPS", queue))
        return {key: count for key, count in found.items() if count}

    def census(self, queue):
        return {
            "keys": self.ask("DBSIZE"),
            "consumers": sum(group["consumers"] for group in self.ask("XINFO GROUPS", queue)),
            "connections": self.ask("INFO", "clients")["connected_clients"],
        }

    def delete_queue(self, queue):
        self.ask("DEL", queue)


class RabbitMQSite(_ServerSite):
    name = "rabbitmq"

    # `list_queues` can be five seconds behind, so ask each quorum queue's state machine.
    _COUNT_MESSAGES = """
        [io:format("~s ~b~n", [element(4, amqqueue:get_name(Q)), Total])
         || Q <- rabbit_amqqueue:list(),
            {ok, {_, Total}, _} <- [ra:local_query(
                amqqueue:get_pid(Q), fun rabbit_fifo:query_messages_total/1)]]."""
    _CENSUS = """
        Queues = rabbit_amqqueue:list(),
        io:format("queues ~b~nexchanges ~b~nconnections ~b~nconsumers ~b~nsessions ~b~n", [
            length(Queues), length(rabbit_exchange:list()),
            length(rabbit_networking:local_connections()),
            length(rabbit_amqqueue:consumers_all(<<"/">>)),
            length(rabbit_amqp_session:list_local())])."""

    def __init__(self, folder):
        self.server = RabbitMQServer(folder, config="heartbeat = 10")  # ends half-open links

    def restart(self):
        self.server.restart()

    def _counts(self, expression):
        lines = re.findall(r"^(\S+) (\d+)$", self.server.ctl("eval", expression), re.MULTILINE)
        return {name: int(count) for name, count in lines}

    def leftovers(self, queue):
        counts = self._counts(self._COUNT_MESSAGES)
        assert queue in counts, counts
        return {
            name: count
            for name, count in counts.items()
            if count and name.startswith((queue, "workerkit")) and name != f"{queue}.dead"
        }

    def census(self, queue):
        return self._counts(self._CENSUS)

    def delete_queue(self, queue):
        self.server.ctl("delete_queue", queue)


SITES = {site.name: site for site in (SQLiteSite, RedisSite, RabbitMQSite)}
