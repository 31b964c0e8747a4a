"""Two inputs at a time."""

import pytest

from graphport.plugin import collect_notes, in_parallel, note


def test_results_keep_their_order_and_few_inputs_are_read_ahead():
    read = []
    results = in_parallel(lambda number: -number, (read.append(n) or n for n in range(100)))
    assert next(results) == 0
    assert len(read) < 10
    assert list(results) == [-number for number in range(1, 100)]


def test_notes_and_errors_reach_the_caller():
    def work(number):
        note(f"Input {number}.")
        return 1 / number

    with collect_notes() as notes, pytest.raises(ZeroDivisionError):
        list(in_parallel(work, [1, 0]))
    assert sorted(notes) == ["Input 0.", "Input 1."]
