"""What a long stage shows, by a clock that the test sets."""

import io
import time

import pytest

from graphport._cli import terminal
from graphport._support import messages, progress
from graphport.plugin import stage, track


@pytest.fixture
def spend(monkeypatch):
    spent = []
    for module in (terminal, progress):
        monkeypatch.setattr(module, "monotonic", lambda: sum(spent))
    return spent.append


@pytest.fixture
def listen(spend, capsys, monkeypatch):
    """Gives a function that returns what was shown since its last call."""
    before = messages.observer.get()

    def start(live=False):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(live)))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "120")
        shell = terminal.Terminal("convert", io.StringIO(), False, lambda *_: None)
        messages.observer.set(shell)
        return lambda: capsys.readouterr().err

    yield start
    messages.observer.set(before)


def test_a_log_gives_the_count_and_the_time_left(listen, spend):
    shown = listen()
    with stage("eval", slow=True):
        for index in track(range(5000), "images"):
            spend(0.25 if index else 30)
    heading, first, second, *others = shown().splitlines()
    assert heading == "eval ..."
    assert first == "  1 of 5,000 images"  # a slow start is no basis
    assert second == "  22 of 5,000 images, about 21 min left"
    assert 20 < len(others) < 60


def test_weights_tell_that_the_large_items_are_still_to_come(listen, spend):
    shown, costs = listen(), [3, 3, 3, 300, 3600]
    for cost in track(costs, "inputs", weights=costs):
        spend(cost)
    assert shown().splitlines() == [
        "  2 of 5 inputs, about 1 h 5 min left",
        "  4 of 5 inputs, about 1 h 0 min left",
    ]
    with pytest.raises(ValueError, match="1 weights for 5 items"):
        next(track(costs, weights=[1]))


def test_nested_loops_give_the_time_of_the_outer_one(listen, spend):
    shown = listen()
    for _ in track("abc", "layers"):
        for _ in track([1, 2]):
            spend(10)
    assert shown().splitlines()[:3] == [
        "  0 of 3 layers, 1 of 2",
        "  1 of 3 layers, about 40 s left",
        "  1 of 3 layers, 1 of 2, about 30 s left",
    ]


def test_the_live_line_drops_the_count_of_a_stage_that_has_ended(listen, spend):
    shown = listen(live=True)

    def line():
        shown()
        text = ""
        while text.count("\r") < 3:
            time.sleep(0.05)
            text += shown()
        return text.split("\r")[-2]

    with stage("budget", slow=True):
        with stage("calibrate", slow=True):
            unfinished = track(range(10), "images")
            for _ in range(4):
                spend(10)
                next(unfinished)
            assert "3 of 10 images, about 1 min left" in (first := line())
            assert "calibrate" in first
        assert "budget" in (second := line())
        assert " of " not in second
    messages.observer.get().stop_progress()
