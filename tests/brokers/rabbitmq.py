"""A RabbitMQ for the tests: the one that TEST_RABBITMQ_URL names, or one started on loopback."""

import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.brokers import free_port, program, wait_until

LOOPBACK = "{127,0,0,1}"
# Erlang's schedulers spin while they wait, which would starve the tests on a small machine.
NO_BUSY_WAITING = "+sbwt none +sbwtdcpu none +sbwtdio none"


class RabbitMQServer:
    """One node, with its files in `folder`. Use it in a `with` block, or `start` and `stop` it.

    `config` has more lines for rabbitmq.conf. `tls` has the paths `ca`, `cert` and `key`, and opens
    `tls_port` too, where a client certificate's common name can log in. `join` is a running node
    to form a cluster with; stop that one last.
    """

    def __init__(self, folder, *, config="", tls=None, join=None):
        self.folder = Path(folder)
        self.port, self.tls_port, self._distribution_port = free_port(), free_port(), free_port()
        self.node = f"rabbit{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self._config, self._tls, self._seed = config, tls, join
        # The nodes of a cluster find each other through one epmd.
        self._epmd_port = join._epmd_port if join else free_port()
        self._epmd = self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def start(self, *, wait=True):
        self._write_files()
        try:
            if self._epmd is None and self._seed is None:
                port = str(self._epmd_port)
                self._epmd = self._spawn("epmd", "-address", "127.0.0.1", "-port", port)
                wait_until(lambda: _listens(self._epmd_port), "epmd")
            self._process = self._spawn("rabbitmq-server")
            if wait:
                wait_until(self._is_up, "RabbitMQ to start", timeout=150)
        except BaseException:
            self.stop()
            raise
        return self

    def kill(self):
        """End the node as a crash would. Its data stays."""
        process, self._process = self._process, None
        _end(process)
        # The process is a shell script. The VM that it started can take a moment longer to die.
        ports = self.port, self.tls_port, self._distribution_port
        if process is not None:
            wait_until(lambda: not any(map(_listens, ports)), "RabbitMQ to let go of its ports")

    def restart(self):
        self.kill()
        self.start()

    def stop(self):
        self.kill()
        epmd, self._epmd = self._epmd, None
        _end(epmd)

    def ctl(self, *arguments, tool="rabbitmqctl"):
        """Run a command against this node, and return what it printed."""
        command = [program(tool), "--node", self.node, "--quiet", *map(str, arguments)]
        port = free_port()
        flags = (
            f"{NO_BUSY_WAITING} -start_epmd false -kernel inet_dist_use_interface {LOOPBACK} "
            f"-setcookie {self._cookie}"
        )
        environment = self._environment() | {
            "RABBITMQ_CTL_ERL_ARGS": flags,
            "RABBITMQ_CTL_DIST_PORT_MIN": str(port),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(port),
        }
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @property
    def _cookie(self):
        return f"tests{self._epmd_port}"

    def _is_up(self):
        assert self._process.poll() is None, (self.folder / "output.log").read_text()[-4000:]
        return _listens(self.port)

    def _spawn(self, name, *arguments):
        with (self.folder / "output.log").open("ab") as log:
            return subprocess.Popen(
                [program(name), *arguments],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _environment(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RABBITMQ_", "ERL_"))}
        return inherited | {
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                f"{NO_BUSY_WAITING} -start_epmd false -kernel inet_dist_use_interface {LOOPBACK}"
            ),
        }

    def _write_files(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        cookie = self.folder / ".erlang.cookie"
        if not cookie.exists():
            cookie.write_text(self._cookie)
            cookie.chmod(0o400)
        lines = [
            f"listeners.tcp.1 = 127.0.0.1:{self.port}",
            "distribution.listener.interface = 127.0.0.1",
            self._config,
        ]
        if self._tls:
            lines += [
                f"listeners.ssl.1 = 127.0.0.1:{self.tls_port}",
                f"ssl_options.cacertfile = {self._tls['ca']}",
                f"ssl_options.certfile = {self._tls['cert']}",
                f"ssl_options.keyfile = {self._tls['key']}",
                "ssl_options.verify = verify_peer",
                "ssl_options.fail_if_no_peer_cert = false",
                "ssl_cert_login_from = common_name",
                "auth_mechanisms.1 = PLAIN",
                "auth_mechanisms.2 = EXTERNAL",
            ]
        if self._seed:
            lines += [
                "cluster_formation.peer_discovery_backend = classic_config",
                f"cluster_formation.classic_config.nodes.1 = {self._seed.node}",
                f"cluster_formation.classic_config.nodes.2 = {self.node}",
            ]
        (self.folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        plugins = "rabbitmq_auth_mechanism_ssl" if self._tls else ""
        (self.folder / "plugins").write_text(f"[{plugins}].\n")


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _end(process):
    """Kill a process that was started here, with the group that it leads."""
    if process is not None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def shared_url(tmp_path_factory):
    if url := os.environ.get("TEST_RABBITMQ_URL"):
        yield url
    else:
        with RabbitMQServer(tmp_path_factory.mktemp("rabbitmq")) as server:
            yield server.url
