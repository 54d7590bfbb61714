import json
import os
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import anyio
import psutil
import pytest

from tests.brokers import wait_until
from workerkit import App

COMMAND = [sys.executable, "-m", "workerkit"]

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


class Project:
    """A folder with the sample app and its settings, in which commands run as a user runs them."""

    def __init__(self, folder, url, queue):
        self.folder, self.url, self.queue = folder, url, queue
        self.environment = {**os.environ, "TEST_QUEUE": queue}
        self.runs = []
        shutil.copy(Path(__file__).with_name("sample_app.py"), folder / "shop.py")
        self.configure()

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")

    def configure(self, toml=""):
        """`QUEUE` in the text stands for the test's queue."""
        head = f'url = {json.dumps(self.url)}\napp = "shop:app"\n'
        self.write("workerkit.toml", head + toml.replace("QUEUE", self.queue))

    def cli(self, *arguments, status=0, input=""):
        done = subprocess.run(
            [*COMMAND, *arguments],
            cwd=self.folder,
            env=self.environment,
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json").stdout)

    def start(self, *arguments, **options):
        self.runs.append(Run(self, arguments, **options))
        return self.runs[-1]

    def publish(self, *payloads, **options):
        App(url=self.url).publish_many_sync(self.queue, payloads, **options)

    def take(self, count):
        """The queue's messages, of which there must be exactly this many."""

        async def poll():
            taken = []
            async with App(url=self.url) as app:
                queue = app.queue(self.queue)
                while len(taken) < count:
                    taken += await queue.poll(count - len(taken), timeout=None, acknowledge="auto")
                assert await queue.poll(timeout=0.05) == []
            return taken

        return anyio.run(poll)

    def events(self, name):
        # The last piece is empty, or a line that is still being written.
        files = self.folder.glob("events-*.jsonl")
        lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def wait_for(self, name, count=1):
        wait_until(lambda: len(self.events(name)) >= count, f"{count} {name!r} events")
        return self.events(name)


class Run:
    """A command in the background, in a process group of its own."""

    def __init__(self, project, arguments, wrapper=(), **options):
        self._log = project.folder / f"run-{len(project.runs)}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, *COMMAND, *arguments],
                cwd=project.folder,
                env=project.environment,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options},
            )

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def wait_for(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count, f"{text!r} in {self._log}")

    def signal(self, number):
        self.process.send_signal(number)

    def exits(self, status=0):
        assert self.process.wait(90) == status, self.output

    def stop(self):
        self.process.terminate()
        self.exits()

    def kill(self):
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform != "win32":
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def probe(port, path):
    """The HTTP status, or None if nothing listens."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
            return answer.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


@pytest.fixture
def project_on(tmp_path, queue):
    made = []

    def make(url):
        made.append(Project(tmp_path, url, queue))
        return made[-1]

    yield make
    for run in [run for project in made for run in project.runs]:
        run.kill()
        print(run.output[-5000:])


@pytest.fixture
def project(project_on, sqlite_url):
    return project_on(sqlite_url)


@pytest.fixture
def any_project(project_on, durable_broker):
    """On each durable backend in turn."""
    return project_on(durable_broker.url)
