"""`burnish diff`, on logs, profiles and engines."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from command_line import BRIEFLY, call, json_of
from graphs import normal, parse
from trtexec_logs import PASTINGS, VERSIONS, log, reformat

pytestmark = pytest.mark.usefixtures("scratch")

STEM = "/stem/Conv + /stem/Relu"
BLOCK = "/body/body.0/conv1/Conv + /body/body.0/Add + /body/body.0/act/Relu"
FOREIGN = "{ForeignNode[/head/Reshape + (Unnamed Layer* 7) [Shuffle].../head/Softmax]}"


def before(version):
    layers = {reformat(version, "input", 0, STEM): 1.0, STEM: 10.0}
    layers |= {reformat(version, "input", 1, BLOCK): 0.5, BLOCK: 60.0}
    return log(version, 100, layers | {"PWN(/gate/Sigmoid, /gate/Mul)": 8.5, FOREIGN: 20.0})


def after(version):
    layers = {reformat(version, "input", 0, STEM): 1.25, STEM: 9.0, BLOCK: 67.0}
    layers |= {reformat(version, "output", 0, BLOCK): 2.0, "PWN(/gate/Sigmoid)": 6.0}
    layers |= {"/gate/Mul": 5.5, FOREIGN: 20.0}
    return log(version, 110, layers, gpu="NVIDIA A10", flags="--noTF32")


def diff_of(first, second, status=(0, 1), flags=""):
    Path("a.log").write_bytes(first.encode() if isinstance(first, str) else first)
    Path("b.log").write_bytes(second.encode() if isinstance(second, str) else second)
    return json_of(f"diff a.log b.log {flags}", status=status)


def assert_explained(diff, old, new):
    assert diff["change_percent"] == pytest.approx(10)
    assert diff["noise_percent"] == pytest.approx(0.1414, abs=1e-3)
    assert [(x["name"], x["before_ms"], x["after_ms"], x["status"]) for x in diff["layers"]] == [
        (BLOCK, 60, 67, "kept"),
        ("PWN(/gate/Sigmoid) | /gate/Mul", 8.5, 11.5, "fused differently"),
        (reformat(new, "output", 0, BLOCK), 0, 2, "added"),
        (reformat(new, "input", 0, STEM), 1, 1.25, "kept"),
        (FOREIGN, 20, 20, "kept"),
        (reformat(old, "input", 1, BLOCK), 0.5, 0, "removed"),
        (STEM, 10, 9, "kept"),
    ]
    differences = {x["what"]: (x["before"], x["after"]) for x in diff["differences"]}
    assert ("Runtime" in differences) == (old != new)
    differences.pop("Runtime", None)
    assert differences == {
        "Device": ("NVIDIA A30", "NVIDIA A10"),
        "Precision": ("FP32+FP16", "FP32"),
        "--fp16": ("given", ""),
        "--noTF32": ("", "given"),
    }
    assert diff["notes"] == []


@pytest.mark.parametrize("version", VERSIONS)
def test_a_log_of_each_version_pairs_with_one_of_version_7(version):
    diff = diff_of(before("7.2"), after(version), status=1)
    assert_explained(diff, "7.2", version)
    assert diff["after"]["compute"]["iterations"] == 40
    assert diff["after"]["facts"]["Runtime"].startswith(f"TensorRT {version.replace('7.2', '7')}")


@pytest.mark.parametrize("version", ["7.2", "8.4", "10.3"])
@pytest.mark.parametrize("pasting", PASTINGS)
def test_pasting_changes_nothing(pasting, version):
    assert_explained(diff_of(before(version), PASTINGS[pasting](after(version))), version, version)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_logs_as_windows_saves_them(encoding):
    text = log("10.3", 2, {"caf\u00e9 \U0001d465": 2.0}).replace("\n", "\r\n")
    assert diff_of(text, text.encode(encoding))["layers"][0]["status"] == "kept"


def test_the_text_says_what_the_json_does():
    diff_of(before("7.2"), after("8.0"))
    text = call("diff a.log b.log", 1).stdout
    assert "+10.0%  slower, beyond the threshold of 3%" in text
    assert text.index(f"+7.00 ms      60.00      67.00  {BLOCK}") < text.index("+3.00 ms")
    added, removed = text.split("reformats added")[1].split("reformats removed")
    assert "Output Tensor 0" in added
    assert "input reformatter 1" in removed
    assert "Device: NVIDIA A30 -> NVIDIA A10" in text


@pytest.mark.parametrize(
    ("median", "spread", "flags", "status", "exceeds_noise"),
    [
        (102.9, 0.1, "", 0, True),
        (103.1, 0.1, "", 1, True),
        (103.1, 0.1, "--threshold 5", 0, True),
        (101, 0.1, "--threshold 0", 1, True),
        (106, 5, "", 0, False),
        (80, 0.1, "", 0, True),
    ],
)
def test_only_a_slowdown_beyond_noise_and_threshold_fails(
    median, spread, flags, status, exceeds_noise
):
    logs = log("8.6", 100, spread=spread), log("8.6", median, spread=spread)
    assert diff_of(*logs, status, flags)["exceeds_noise"] == exceeds_noise


def test_a_log_without_a_profile_gives_the_summary_alone():
    diff = diff_of(before("8.6"), log("8.6", 120), status=1)
    assert (diff["change_percent"], diff["layers"]) == (pytest.approx(20), [])
    assert "b.log has no times for its layers" in diff["notes"][0]


def test_a_profile_that_lacks_rows_is_flagged():
    cut = "".join(line for line in after("8.6").splitlines(True) if "gate/Mul" not in line)
    assert "lacks rows" in diff_of(before("8.6"), cut)["notes"][0]


def test_a_file_with_several_runs_asks_which():
    Path("runs.log").write_text(before("8.6") + "$ trtexec\n" + after("8.6"))
    error = call("diff runs.log runs.log", 2).stderr
    assert "holds 2 runs; say which with --before-run N" in error
    assert "2: 110 ms, 7 layers" in error
    assert "--after-run" in call("diff runs.log runs.log --before-run 1 --after-run 3", 2).stderr
    diff = json_of("diff runs.log runs.log --before-run 1 --after-run 2", status=1)
    assert_explained(diff, "8.6", "8.6")


def test_trtexecs_profile_json():
    entries = [{"count": 9}, {"name": STEM, "timeMs": 99, "averageMs": 11, "percentage": 100}]
    diff = diff_of(log("8.0", 20, {"/stem/Conv": 7.0, "/stem/Relu": 3.0}), json.dumps(entries), 1)
    assert (diff["change_percent"], diff["noise_percent"]) == (pytest.approx(10), None)
    assert [(x["name"], x["before_ms"]) for x in diff["layers"]] == [(STEM, 10)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("hello", "it is not an engine, a Burnish profile, a trtexec log"),
        ("ftrt\0\0\0\0", "TensorRT plan"),
        (log("8.6", None), "neither"),
        ("[01/02/2025-03:04:05] [E] Cannot find input tensor\n", "failed.*Cannot find input"),
        ('[{"name": "a", "averageMs": ', "damaged or cut off"),
        ('[{"name": "a", "averageMs": -1}]', "averageMs"),
        ('[{"computeMs": 1}]', "--exportTimes"),
        ('{"a": 1}', "no profile"),
        ('{"a": ' * 100, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_says_why(text, cause):
    Path("a.log").write_text(before("8.6"))
    Path("b.log").write_text(text)
    assert re.match(f"error: b.log: .*{cause}", call("diff a.log b.log", 2).stderr)


def save_chain(name, width):
    model = parse(
        """(float[256,256] x) => (float[256,256] y) {
            first = MatMul(x, w1)
            a = Relu(first)
            grown = MatMul(a, w2)
            y = ReduceMax<keepdims = 0>(split, last)
            split = Reshape(grown, shape)
        }""",
        w1=normal(256, 256),
        w2=normal(256, 256 * width),
        shape=np.array([256, 256, -1]),
        last=np.array([2]),
    )
    onnx.save(model, name)


def test_two_engines_are_timed_and_their_layers_paired(device):
    save_chain("a.onnx", 2)
    save_chain("b.onnx", 64)
    call(f"build a.onnx -o a.engine --device {device} -O 0")
    call(f"build b.onnx -o b.engine --device {device} -O 0 --precision fp32")
    diff = json_of(f"diff a.engine b.engine --device {device} {BRIEFLY}", status=(0, 1))
    assert diff["before"]["compute"]["iterations"] >= 20
    assert {"what": "--precision", "before": "", "after": "fp32"} in diff["differences"]
    assert {layer["status"] for layer in diff["layers"]} == {"kept"}
    grown = next(layer for layer in diff["layers"] if layer["name"].startswith("/grown"))
    sides = [diff[side]["layers"][grown[f"{side}_layers"][0]] for side in ("before", "after")]
    assert sides[1]["flops"] == 32 * sides[0]["flops"]
    assert grown["before_tactic"]

    Path("a.json").write_text(call(f"profile a.engine --device {device} {BRIEFLY} --json").stdout)
    mixed = json_of(f"diff a.json b.engine --device {device} {BRIEFLY}", status=(0, 1))
    assert {x["name"] for x in mixed["layers"]} == {x["name"] for x in diff["layers"]}
    assert json_of("diff a.json a.json")["change_percent"] == 0
