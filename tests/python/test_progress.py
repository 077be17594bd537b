"""Progress must stay visible, and must not cost much."""

import threading
import time

import numpy as np

import burnish
from burnish._progress import reporting


def many_weights():
    network = burnish.Network(21)
    x = network.add_input("x", "float32", (1, 8))
    for matrix in np.random.default_rng(0).standard_normal((40, 8, 8), np.float32):
        x = network.add_node("Tanh", [network.add_node("MatMul", [x, matrix])])
    network.add_output("y", x)
    return network


def reports_with_a_pause(seconds):
    reports = []

    def note(*report):
        reports.append(report)
        time.sleep(seconds)

    burnish.build(many_weights(), device="cpu", progress=note)
    return reports


def test_a_slow_callback_gets_fewer_reports_but_the_end_of_each_phase():
    quick, slow = reports_with_a_pause(0), reports_with_a_pause(0.05)
    assert len(slow) < len(quick)
    assert [r for r in slow if r[1] == r[2]] == [r for r in quick if r[1] == r[2]]


def test_the_display_is_redrawn_during_a_long_step_and_then_stops(capsys):
    shown, deadline = "", time.monotonic() + 60
    with reporting(True) as report:
        report("tuning", 3, 7)
        while shown.count("tuning 3/7") < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
            shown += capsys.readouterr().err
    assert shown.count("tuning 3/7") >= 2
    assert "burnish-progress" not in [thread.name for thread in threading.enumerate()]
