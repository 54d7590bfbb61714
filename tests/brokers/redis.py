"""Redis and Valkey servers on loopback."""

import os
import socket
import subprocess

from tests.brokers import free_port, program, wait_until


class RedisServer:
    """A server of a test's own. It keeps its port and folder across restarts.

    `options` are command-line words, such as "--appendonly", "yes". With `tls`, the port speaks
    only TLS, and the options must name the certificates. `config` is the text of a configuration
    file, which a Sentinel needs.
    """

    def __init__(self, folder, *options, name="redis-server", tls=False, config=None, port=None):
        self.port = port or free_port()
        self.folder = folder
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}/0"
        self.process = None
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / "server.log"
        self._command = [program(name)]
        if config is not None:
            (folder / "server.conf").write_text(config)
            self._command.append(str(folder / "server.conf"))
        ports = ["--port", 0, "--tls-port", self.port] if tls else ["--port", self.port]
        self._command += map(str, ["--bind", "127.0.0.1", *ports, "--save", "", *options])

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT
            )
        wait_until(self._is_listening, f"{self._command[0]} to listen")
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self):
        self.kill()
        return self.start()

    def client(self, **options):
        """A plain blocking client, for looking at the server and meddling with it."""
        import redis

        return redis.Redis("127.0.0.1", self.port, protocol=2, **options)

    def _is_listening(self):
        assert self.process.poll() is None, self._log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def shared_url(tmp_path_factory):
    if url := os.environ.get("TEST_REDIS_URL"):
        yield url
        return
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url
