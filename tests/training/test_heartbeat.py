"""The launcher's watch for a hang, on a clock that the test turns."""

import queue
from types import SimpleNamespace

import pytest

from oellm.run import heartbeat

JOB = {"comm.init_timeout_seconds": 30, "comm.train_timeout_seconds": 10}


@pytest.mark.parametrize(
    ("events", "second", "message"),
    [
        ({}, 141, "raise comm.init_timeout_seconds"),
        # Loading beats, and so does each rank as it begins the first step. Compiling comes after that.
        ({1: heartbeat.beat, 5: heartbeat.beat, 9: heartbeat.beat}, 150, "the first step did not end in 141 s"),
        ({1: heartbeat.beat, 5: heartbeat.beat, 100: heartbeat.end_start_up}, 121, "no step ended in 21 s"),
    ],
)
def test_the_limit_of_a_step_applies_only_after_the_first(tmp_path, monkeypatch, events, second, message):
    clock = SimpleNamespace(now=0)

    def sleep(seconds):
        clock.now += seconds
        if clock.now in events:
            events[clock.now]()

    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(sleep=sleep, monotonic_ns=lambda: clock.now))
    monkeypatch.setenv(heartbeat.HEARTBEAT_VARIABLE, "")
    messages = queue.Queue()
    heartbeat.watch_heartbeat(tmp_path / "heartbeat", JOB, messages.put)
    assert message in messages.get(timeout=60)
    assert clock.now == second
