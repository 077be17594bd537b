"""Python threads, the caller's activation memory, and the caller's CUDA context."""

import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import burnish
from graphs import MLP, assert_matches, mlp_inputs, normal, parse, reference, references


def test_eight_threads_make_ten_thousand_calls(mlp):
    batches = [mlp_inputs(rows, rows) for rows in range(1, 24)]
    expected = references(MLP, batches)

    def work(first):
        for call in range(first, 10_000, 8):
            assert_matches(mlp.run(batches[call % 23]), expected[call % 23])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_run_releases_the_gil():
    """With a switch interval this long, another thread runs only if the GIL is given up."""
    model = parse("(float[n,512] x) => (float[n,512] y) { y = MatMul(x, w) }", w=normal(512, 512))
    engine = burnish.build(model, device="cpu", threads=1, optimization_level=0)
    inputs, go, seen = {"x": normal(2048, 512)}, threading.Event(), []
    watcher = threading.Thread(target=lambda: go.wait() and seen.append(True))
    engine.run(inputs)
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(engine.run(inputs) and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
    watcher.join()


def test_contexts_share_the_callers_activation_memory(mlp, device):
    contexts = [mlp.create_context() for _ in range(2)]
    batches = [mlp_inputs(rows) for rows in (300, 7)]
    for context, inputs in zip(contexts, batches, strict=True):
        for name, array in inputs.items():
            context.bind(name, torch.from_numpy(array).to(device))
    needed = contexts[0].activation_bytes_needed
    assert needed >= 300 * 64 * 4
    memory = torch.empty(needed + 1, dtype=torch.uint8, device=device)[1:]
    for context, inputs in [*zip(contexts, batches, strict=True)] * 3:
        memory.fill_(255)
        context.set_activation_memory(memory)
        context.enqueue()
        outputs = {name: context.output(name).cpu().numpy() for name in ("y", "label")}
        assert_matches(outputs, reference(MLP, inputs))
        assert (memory != 255).any()
    assert contexts[0].activation_bytes < 300 * 64 * 4

    contexts[0].set_activation_memory(memory[:1000])
    with pytest.raises(burnish.InputError, match="this run needs"):
        contexts[0].enqueue()
    for wrong in (memory[::2], memory[:0], np.zeros(needed, np.float32)):
        with pytest.raises(burnish.InputError, match="flat, dense and writable"):
            contexts[0].set_activation_memory(wrong)
    contexts[0].set_activation_memory(None)
    contexts[0].enqueue()
    assert_matches(
        {"y": contexts[0].output("y").cpu().numpy()}, {"y": reference(MLP, batches[0])["y"]}
    )


@pytest.mark.gpu
def test_without_graphs_another_thread_may_wait_for_the_whole_card(monkeypatch):
    monkeypatch.setenv("BURNISH_CUDA_GRAPHS", "no")
    with pytest.raises(burnish.InputError, match="use on or off"):
        burnish.build(MLP, device="cuda")
    monkeypatch.setenv("BURNISH_CUDA_GRAPHS", "off")
    engine, done = burnish.build(MLP, device="cuda", optimization_level=1), threading.Event()
    batches = [mlp_inputs(rows, rows) for rows in range(1, 100)]

    def disturb():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        disturber = pool.submit(disturb)
        try:
            for inputs, expected in zip(batches, references(MLP, batches), strict=True):
                for _ in range(4):
                    assert_matches(engine.run(inputs), expected)
        finally:
            done.set()
        disturber.result()


def work_in_a_context_of_our_own():
    driver, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
    engine = burnish.build(MLP, device="cuda", optimization_level=1)

    def check():
        for _ in range(3):
            assert_matches(engine.run(mlp_inputs()), reference(MLP, mlp_inputs()))

    check()
    with ThreadPoolExecutor(1) as pool:  # That thread has no current context.
        pool.submit(check).result()
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    driver.cuCtxGetCurrent(ctypes.byref(current))
    assert (current.value, is_active.value) == (own.value, 0)


@pytest.mark.gpu
def test_an_engine_keeps_to_the_callers_cuda_context():
    subprocess.run([sys.executable, Path(__file__)], check=True)


if __name__ == "__main__":
    work_in_a_context_of_our_own()
