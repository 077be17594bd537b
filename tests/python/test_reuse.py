"""Building with an earlier engine's choices, and with forced ones."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from command_line import call, json_of
from graphs import assert_matches, reference
from quantizable import RESIDUAL, images

FLAGS = "--precision fp16 --shape x=2x3x16x16 -O 1"


@pytest.fixture(autouse=True)
def old(scratch, device):
    onnx.save(RESIDUAL, "m.onnx")
    return json_of(f"build m.onnx -o old.engine --device {device} --layers {FLAGS}")


def tactics(built):
    return {layer["name"]: layer["tactic"] for layer in built["profiles"][0]["layers"]}


@pytest.mark.parametrize("flags", [FLAGS, ""], ids=["repeated", "inherited"])
def test_a_replay_gives_the_same_bytes(device, flags):
    built = json_of(
        f"build m.onnx -o new.engine --device {device} --reuse old.engine --no-retune {flags}"
    )
    assert (built["tactics_timed"], built["kernels_compiled"]) == (0, 0)
    assert Path("new.engine").read_bytes() == Path("old.engine").read_bytes()


def test_new_weights_need_no_tuning(device, old):
    model = onnx.load("m.onnx")
    for weight in model.graph.initializer:
        weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(-0.9)).tobytes()
    options = {"precision": "fp16", "shapes": {"x": (2, 3, 16, 16)}, "device": device}
    engine = burnish.build(model, reuse="old.engine", retune=False, **options)
    assert engine.stats.tactics_timed == 0
    assert {layer.name: layer.tactic for layer in engine.layers()} == tactics(old)
    assert_matches(engine.run(images(1)[0]), reference(model, images(1)[0]), "fp16")


def test_a_flag_wins_over_the_old_engines_option(device):
    line = f"build m.onnx -o old.engine --device {device} --reuse old.engine --precision fp32"
    assert "--precision=fp32 --shape=x=2x3x16x16" in call(line).stderr
    assert json_of("inspect old.engine")["precision"] == "fp32"


def test_tuning_for_several_streams_is_right_and_is_kept_in_the_file(device):
    line = f"build m.onnx --device {device} --reuse"
    log = call(f"{line} old.engine -o four.engine --tune-streams 4 -v").stderr
    assert "rejected" not in log
    assert "--tune-streams=4" in json_of("inspect four.engine")["flags"]
    engine = burnish.load("four.engine", device=device, tune="error")
    assert_matches(engine.run(images(1)[0]), reference(RESIDUAL, images(1)[0]), "fp16")
    call(f"{line} four.engine -o again.engine --no-retune")
    assert Path("again.engine").read_bytes() == Path("four.engine").read_bytes()


def test_a_forced_tactic_is_kept_in_the_file(device, old):
    line = f"build m.onnx -o new.engine --device {device} --reuse old.engine --no-retune --layers"
    error = call(f"{line} --layer-tactic /again=absent", 2).stderr
    forced = error.split("those on offer are ")[1].split('"')[-2]
    expected = tactics(old) | {"/again + /summed + /d": forced}
    assert tactics(json_of(f"{line} --layer-tactic /again={forced}")) == expected
    engine = burnish.load("new.engine", device=device, tune="error")
    assert {layer.name: layer.tactic for layer in engine.layers()} == expected
    assert_matches(engine.run(images(1)[0]), reference(RESIDUAL, images(1)[0]), "fp16")
    assert "matches no layer" in call(f"{line} --layer-tactic /absent={forced}", 2).stderr


def test_a_file_to_reuse_must_be_an_engine():
    assert "not a Burnish engine" in call("build m.onnx -o new.engine --reuse m.onnx", 2).stderr
    assert "--reuse" in call("build m.onnx -o new.engine --no-retune", 2).stderr
