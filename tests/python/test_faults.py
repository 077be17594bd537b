"""Interruptions, kills, full disks, damaged caches and too little memory."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from command_line import COMMAND, call, json_of
from graphs import MLP, assert_matches, mlp_inputs, normal, parse, reference

pytestmark = pytest.mark.usefixtures("scratch")


def chain(widths):
    """Products of different sizes, each with enough work to be tuned."""
    nodes = "\n".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(widths) - 1))
    ports = f"(float[256,{widths[0]}] x0) => (float[256,{widths[-1]}] x{len(widths) - 1})"
    weights = {f"w{i}": normal(*widths[i : i + 2]) / 16 for i in range(len(widths) - 1)}
    return parse(f"{ports} {{ {nodes} }}", **weights)


LONG = chain(range(256, 576, 8))


def timed(model, device="cpu", **options):
    return burnish.build(model, device=device, progress=False, **options).stats.tactics_timed


def stop_while_tuning(command, number):
    """Sends the signal once a layer has been decided, and returns the status and the log."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # Python may raise while it logs a choice, and so before that one is kept.
        for _ in range(2):
            next(line for line in process.stderr if "chosen, " in line)
        process.send_signal(number)
        log = process.stderr.read()
    return process.returncode, log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_goes_on_from_where_it_was_stopped(number):
    onnx.save(LONG, "m.onnx")
    Path("m.engine").write_text("the old engine")
    line = "build m.onnx -o m.engine --device cpu --threads 1"
    status, log = stop_while_tuning([COMMAND, *line.split(), "-v"], number)
    assert status == -number
    assert "what was tuned is in m.engine.resume" in log
    assert Path("m.engine").read_text() == "the old engine"
    assert 0 < json_of(line)["tactics_timed"] < timed(LONG, threads=1)
    assert sorted(os.listdir()) == ["m.engine", "m.onnx"]


def test_another_file_with_the_name_for_resuming_is_left_alone():
    onnx.save(MLP, "m.onnx")
    Path("m.engine.resume").write_text("my notes")
    call("build m.onnx -o m.engine --device cpu")
    assert Path("m.engine.resume").read_text() == "my notes"


def test_ctrl_c_in_python_keeps_what_was_tuned():
    onnx.save(LONG, "m.onnx")
    script = (
        "import burnish, logging; logging.basicConfig(level='DEBUG');"
        "burnish.build('m.onnx', device='cpu', threads=1, timing_cache='c', progress=False)"
    )
    status, log = stop_while_tuning([sys.executable, "-c", script], signal.SIGINT)
    assert status == -signal.SIGINT
    assert "KeyboardInterrupt" in log
    assert 0 < timed(LONG, threads=1, timing_cache="c") < timed(LONG, threads=1)


def test_a_stopped_build_keeps_its_layers_on_each_device(device):
    def stop(phase, done, total):
        if phase == "tuning" and done == total - 1:
            raise KeyboardInterrupt

    model, options = chain([256, 264, 272, 280]), {"optimization_level": 2}
    with pytest.raises(KeyboardInterrupt):
        burnish.build(model, device=device, timing_cache="c", progress=stop, **options)
    assert 0 < timed(model, device, timing_cache="c", **options) < timed(model, device, **options)


def test_a_kill_while_saving_leaves_a_whole_engine_and_a_whole_cache(caplog):
    onnx.save(MLP, "m.onnx")
    burnish.build(MLP, device="cpu", timing_cache="c").save("m.engine")
    script = """if True:
        import burnish, itertools, os
        for rows in itertools.count(os.getpid() % 1000 + 1):
            shapes = {"x": ((1, 32), (rows, 32), (9999, 32))}
            engine = burnish.build("m.onnx", device="cpu", timing_cache="c", shapes=shapes,
                                   optimization_level=0, progress=False)
            print(flush=True)
            engine.save("m.engine")"""
    for pause in (0, 0.001, 0.003, 0.01, 0.03):
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
            assert process.stdout.readline()
            time.sleep(pause)
            process.kill()
        engine = burnish.load("m.engine", device="cpu", timing_cache="c")
        assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()))
    assert "timing cache" not in caplog.text


def test_a_full_disk_leaves_the_cache_as_it_was():
    onnx.save(LONG, "m.onnx")
    timed(MLP, timing_cache="c")
    before = Path("c").read_bytes()

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), len(before)))

    result = call("run m.onnx --device cpu -O 0 --timing-cache c", preexec_fn=fill_disk)
    assert "the timing cache was not saved" in result.stderr
    assert Path("c").read_bytes() == before
    assert sorted(os.listdir()) == ["c", "m.onnx"]


def test_processes_share_a_cache():
    models = [chain([256 + 8 * i, 320]) for i in range(4)]
    for i, model in enumerate(models):
        onnx.save(model, f"{i}.onnx")
    flags = ["--device", "cpu", "--timing-cache", "c", "-q"]
    builds = [
        subprocess.Popen([COMMAND, "build", f"{i}.onnx", "-o", f"{i}.engine", *flags])
        for i in range(len(models))
    ]
    assert [build.wait() for build in builds] == [0] * len(models)
    assert timed(models[0]) > 0
    assert [timed(model, timing_cache="c") for model in models] == [0] * len(models)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:5], lambda b: b[:-9], lambda b: b[:-9] + b"?" + b[-8:]]
)
def test_a_damaged_cache_is_set_aside(damage, caplog):
    model = chain([256, 320])
    timed(model, timing_cache="c")
    Path("c").write_bytes(damaged := damage(Path("c").read_bytes()))
    assert timed(model, timing_cache="c") > 0
    assert f"is set aside as {Path('c.damaged').resolve()}" in caplog.text
    assert Path("c.damaged").read_bytes() == damaged
    assert timed(model, timing_cache="c") == 0


def test_a_run_that_is_out_of_memory_does_no_harm(device):
    model = parse(
        """(float[n,1] x) => (float[n,1] y) {
            t = Transpose(x)
            square = MatMul(x, t)
            y = MatMul(square, x)
        }"""
    )
    engine = burnish.build(model, device=device, optimization_level=0)
    context, small = engine.create_context(), {"x": normal(9, 1)}
    for _ in range(2):
        huge = np.zeros((1 << 23, 1), np.float32)
        with pytest.raises(burnish.OutOfMemoryError, match="smaller"):
            engine.run({"x": huge})
        context.bind("x", huge)
        with pytest.raises(burnish.OutOfMemoryError):
            context.enqueue()
        assert_matches(engine.run(small), reference(model, small))
        context.bind("x", small["x"])
        context.bind("y", y := np.empty_like(small["x"]))
        context.enqueue()
        context.synchronize()
        context.unbind("y")
        assert_matches({"y": y}, reference(model, small))
