import re

from tests.faults.processes import Process
from tests.faults.soak import level


def test_warming_up_and_a_spike_are_level_and_a_steady_rise_is_not():
    assert level([1, 5, 9, 9, 9, 9, 9, 9, 9, 9, 30, 9], slack=0)[-1]
    assert not level(range(12), slack=2)[-1]


def test_the_soak_fails_on_a_leak(tmp_path):
    options = "--minutes", 0.1, "--backend", "sqlite", "--app", "tests.faults.apps.leaking"
    with Process.python(
        "tests.faults.soak", *options, log=tmp_path / "log", TMPDIR=tmp_path
    ) as soak:
        try:
            assert soak.popen.wait(150) == 1, soak.last_words
        finally:
            soak.popen.terminate()  # it has processes of its own to end
            soak.popen.wait(20)
    growing = re.findall(r"worker (\w+) .* GROWING", soak.log.read_text())
    assert growing == ["KiB", "threads", "sockets", "descriptors"], soak.last_words
