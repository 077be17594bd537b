"""`burnish serve`, on loopback, through NVIDIA's tritonclient and plain HTTP."""

import contextlib
import gzip
import http.client
import json
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from command_line import call
from doc_pages import blocks_of
from graphs import assert_matches, references

triton = pytest.importorskip("tritonclient.http")
import psutil  # noqa: E402

import server  # noqa: E402
from serving import ENCODER, sentence  # noqa: E402

SENTENCES = [sentence(length, 1 + length % 2) for length in range(20, 32)]
EXPECTED = references(ENCODER, SENTENCES)
INFER = "/v2/models/encoder/infer"
LIMIT, QUEUE = 100_000, 16


def ask(client, number, binary=True, **options):
    """Checks the answer, and returns the server's notes on it."""
    inputs = server.triton_inputs(SENTENCES[number % len(SENTENCES)], binary)
    result = client.infer("encoder", inputs, **options)
    wanted = EXPECTED[number % len(SENTENCES)]
    names = [output["name"] for output in result.get_response()["outputs"]]
    assert_matches({x: result.as_numpy(x) for x in names}, {x: wanted[x] for x in names})
    return result.get_response()


def send(address, body=None, headers=None, path=INFER, method="POST"):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def body_with(first=None, **fields):
    ids = {"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [[1, 2]]} | (first or {})
    mask = {"name": "mask", "datatype": "FP32", "shape": [1, 2], "data": [1, 1.0]}
    return json.dumps({"inputs": [ids, mask]} | fields).encode()


def binary(size, tail):
    head = body_with({"data": None, "parameters": {"binary_data_size": size}})
    return head + bytes(tail), {"Inference-Header-Content-Length": str(len(head))}


GZIP = {"Content-Encoding": "gzip"}
REFUSALS = [
    (b"", {}, 400, "not JSON"),
    (b"\xff{", {}, 400, "not JSON"),
    (b"[" * 90_000, {}, 400, "not JSON"),
    (b"[]", {}, 400, "JSON object"),
    (body_with(inputs=3), {}, 400, '"inputs", as a list'),
    (body_with(inputs=[]), {}, 400, "are missing"),
    (body_with(inputs=[7]), {}, 400, "must be an object"),
    (body_with({"name": "\ud800"}), {}, 400, "no input"),
    (body_with({"name": "mask"}), {}, 400, "given twice"),
    (body_with({"datatype": "INT32"}), {}, 400, "the model takes INT64"),
    (body_with({"datatype": "\ud800"}), {}, 400, "the model takes INT64"),
    (body_with({"shape": [2]}), {}, 400, "the model takes [-1, -1]"),
    (body_with({"shape": [-1, -2]}), {}, 400, "has the shape"),
    (body_with({"shape": [1, 3]}), {}, 400, "has 2 values"),
    (body_with({"shape": [1, 3], "data": [1, 2, 3]}), {}, 400, "mask"),
    (body_with().replace(b"[1, 2], ", b"[0, 2], "), {}, 400, "has 2 values"),
    (re.sub(rb'\[1, 2\], "data": [^}]*', b'[0, 2], "data": []', body_with()), {}, 400, "range"),
    (body_with({"data": [1, 2.5]}), {}, 400, "holds a float"),
    (body_with({"data": [1, [2]]}), {}, 400, "holds a list"),
    (body_with({"data": [1, 2**63]}), {}, 400, "does not fit int64"),
    (body_with({"parameters": {"shared_memory_region": "a"}}), {}, 400, "not supported"),
    (body_with(outputs=[{"name": "logits"}]), {}, 400, "no output 'logits'"),
    (body_with(), {"Inference-Header-Content-Length": "9999"}, 400, "must be a number"),
    (*binary(16, 15), 400, "15 bytes are left"),
    (*binary(8, 16), 400, "needs 16 bytes"),
    (*binary(16, 17), 400, "belong to no input"),
    (body_with(), GZIP, 400, "not valid gzip"),
    (body_with(), {"Content-Encoding": "br"}, 415, "use gzip"),
    (bytes(LIMIT + 1), {}, 413, f"limit of {LIMIT} bytes"),
    (bytes(100 * LIMIT), {}, 413, f"limit of {LIMIT} bytes"),
    ((bytes(LIMIT // 2),) * 3, {}, 413, "limit"),  # In chunks, with no length.
    (gzip.compress(bytes(100 * LIMIT)), GZIP, 413, "limit"),
]


def check_routes(client, address):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("encoder", "1")
    assert not client.is_model_ready("encoder", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    about = client.get_model_metadata("encoder")
    assert about["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
    assert about["outputs"][1] == {"name": "pooled", "datatype": "FP32", "shape": [-1, 8]}
    assert send(address, path="/v2/models/other/infer")[0] == 404
    assert send(address, path="/", method="GET")[0] == 404
    assert send(address, method="GET") == (405, {"error": "this route takes POST"})


def check_encodings(client):
    assert ask(client, 0, request_id="né")["id"] == "né"
    assert ask(client, 1, request_compression_algorithm="gzip")["model_name"] == "encoder"
    ask(client, 2, binary=False, request_compression_algorithm="deflate", model_version="1")
    as_text = triton.InferRequestedOutput("pooled", binary_data=False)
    assert [x["name"] for x in ask(client, 3, outputs=[as_text])["outputs"]] == ["pooled"]
    mixed = ask(client, 4, outputs=[as_text, triton.InferRequestedOutput("states")])["outputs"]
    assert ["data" in output for output in mixed] == [True, False]


def check_refusals(address):
    assert send(address, body_with())[0] == 200
    for body, headers, status, cause in REFUSALS:
        answer = send(address, body, headers)
        assert answer[0] == status, (cause, answer)
        assert cause in answer[1]["error"]


def replicas_of(process):
    """Ray names each of its processes by its job."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::ServeReplica:burnish-encoder:Replica"):
                found.append(child)
    return found


def check_the_queue_is_bounded(address, process):
    stalled = replicas_of(process)
    with ThreadPoolExecutor(QUEUE + 4) as pool:
        for replica in stalled:
            replica.suspend()
        calls = [pool.submit(send, address, body_with()) for _ in range(QUEUE + 4)]
        deadline = time.monotonic() + 20
        while sum(each.done() for each in calls) < 4 and time.monotonic() < deadline:
            time.sleep(0.02)
        for replica in stalled:
            replica.resume()
    assert sorted(each.result()[0] for each in calls) == [200] * QUEUE + [503] * 4
    assert any("is full" in each.result()[1].get("error", "") for each in calls)


def check_a_kill_under_load(address, process):
    notes, stop = [], threading.Event()

    def load(number):
        with triton.InferenceServerClient(address, network_timeout=120) as client:
            while not stop.is_set():
                notes.append(ask(client, number := number + 1)["parameters"])

    def wait_for_replicas(count, after):
        deadline = time.monotonic() + 120
        while len(notes) < after + 100 or len({note["replica"] for note in notes}) < count:
            assert time.monotonic() < deadline
            assert not any(each.done() and each.result() is None for each in callers)
            time.sleep(0.05)

    with ThreadPoolExecutor(12) as pool:
        callers = [pool.submit(load, number) for number in range(12)]
        try:
            wait_for_replicas(2, 0)
            # Stopped first, so that requests are sure to be inside it when it dies.
            victim, _ = replicas_of(process)
            victim.suspend()
            time.sleep(0.3)
            victim.kill()
            wait_for_replicas(3, len(notes))
        finally:
            stop.set()
    for caller in callers:
        caller.result()
    assert max(note["batch_size"] for note in notes) > 2


def check_loopback(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    hosts = set()
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard/dashboard.py") for word in member.cmdline())
            assert member.nice() == os.nice(0)
            for each in member.net_connections():
                hosts |= {end.ip for end in (each.laddr, each.raddr) if end}
    assert "127.0.0.1" in hosts
    assert hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    return family


def test_two_replicas(device, tmp_path):
    """One test, since a server takes many seconds to start."""
    onnx.save(ENCODER, model := tmp_path / "encoder.onnx")
    [example] = blocks_of("serving.md", "sh")
    flags = (
        f"{example.removeprefix('burnish serve encoder.onnx')} "
        f"--device {device} --batch-wait-ms 2 --max-queue {QUEUE} "
        f"--max-request-bytes {LIMIT} --shape ids=1x1:4x16:32x64 --shape mask=1x1:4x16:32x64"
    )
    with server.serving(model, flags) as (address, process):
        with triton.InferenceServerClient(address) as client:
            check_routes(client, address)
            check_encodings(client)
        check_refusals(address)
        check_the_queue_is_bounded(address, process)
        check_a_kill_under_load(address, process)
        family = check_loopback(process)
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(60) == 0
    _, alive = psutil.wait_procs(family, timeout=30)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("missing.onnx", "no such file"),
        ("m.onnx --pad idz=0", "the inputs are ids, mask"),
        ("m.onnx --pad ids", "NAME=NUMBER"),
        ("m.onnx --replicas 0", "from 1 up"),
        ("m.onnx --gpu-share 2", "0.01 to 1"),
        ("m.onnx --port {taken}", "cannot listen"),
        ("m.engine --precision fp16", "is an engine"),
    ],
)
def test_bad_usage_is_refused_before_ray_starts(scratch, flags, cause):
    Path("m.onnx").write_bytes(ENCODER.SerializeToString())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = flags.format(taken=listener.getsockname()[1])
        assert cause in call(f"serve --port {server.free_port()} {flags}", 2).stderr
