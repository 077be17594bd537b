"""Made-up trtexec logs in the layout of each version, and what pasting does to them."""

import textwrap

STAMP = "[01/02/2025-03:04:05] "
VERSIONS = {
    "7.2": "",
    "8.0": "8001",
    "8.4": "8403",
    "8.6": "8601",
    "10.3": "100300",
    "11": "110000",
}


def reformat(version, side, index, layer):
    if version == "7.2":
        return f"{layer} {side} reformatter {index}"
    return f"Reformatting CopyNode for {side.title()} Tensor {index} to {layer}"


def _summary(version, median, spread):
    low, high = median - spread, median + spread
    if version == "7.2":
        lines = []
        for title, more in (("Host Latency", 7), ("Enqueue Time", -median / 2), ("GPU Compute", 0)):
            figures = {"min": low, "max": high, "mean": median, "median": median}
            lines += [title, *(f"{name}: {value + more:g} ms" for name, value in figures.items())]
            lines.append(f"percentile: {high + more:g} ms at 99%")
        return [*lines, f"total compute time: {median * 40 / 1000:g} s"]
    lines = ["=== Performance summary ===", f"Throughput: {1000 / median:g} qps"]
    for title, more in (("Latency", 7), ("GPU Compute Time", 0), ("D2H Latency", -median / 2)):
        lines.append(
            f"{title}: min = {low + more:g} ms, max = {high + 50 + more:g} ms, mean = "
            f"{median + 1 + more:g} ms, median = {median + more:g} ms, "
            f"percentile(90%) = {high + more:g} ms, percentile(99%) = {high + 40 + more:g} ms"
        )
    return [*lines, "Total GPU Compute Time: 3.01 s"]


def _table(version, layers):
    total = sum(layers.values())
    width = max(map(len, layers)) + 1
    rows = [*layers.items(), ("Total", total)]
    if version in ("7.2", "8.0", "8.4"):
        median = version == "8.4"
        lines = [
            f"{'Layer':>{width}}   Time (ms)   Avg. Time (ms)"
            f"{'   Median Time (ms)' * median}   Time %"
        ]
        for name, ms in rows:
            middle = f"{ms * 0.9:19.4f}" * median
            lines.append(f"{name:>{width}}{ms * 11:12.2f}{ms:17.4f}{middle}{100 * ms / total:9.1f}")
    else:
        lines = ["   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"]
        for name, ms in rows:
            lines.append(
                f"{ms * 11:11.2f}{ms:13.4f}{ms * 0.9:13.4f}{100 * ms / total:10.1f}   {name}"
            )
    return ["=== Profile (11 iterations ) ===", *lines, ""]


def log(version, median, layers=None, spread=0.1, gpu="NVIDIA A30", flags="--fp16"):
    number = f" [TensorRT v{VERSIONS[version]}]" if VERSIONS[version] else ""
    banner = (
        f"TensorRT.trtexec{number} # /opt/bin/trtexec --onnx=models/a_long_model_name.onnx {flags} "
        "--saveEngine=engines/a_long_model_name.plan --dumpProfile --separateProfileRun"
    )
    lines = [
        "=== Model Options ===",
        "Format: ONNX",
        "=== Build Options ===",
        f"Precision: FP32{'+FP16' * ('--fp16' in flags)}",
        "=== Device Information ===",
        f"Selected Device: {gpu}",
        "Starting inference",
        "Timing trace has 40 queries over 3.02 s",
        *(_summary(version, median, spread) if median else []),
        *(_table(version, layers) if layers else []),
    ]
    body = "".join(f"{STAMP}[I] {line}\n" for line in lines)
    return f"&&&& RUNNING {banner}\n{body}&&&& PASSED {banner}\n"


def _each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def _cut(width, tidy):
    return _each_line(
        lambda line: "\n".join(tidy(line[at : at + width]) for at in range(0, len(line), width))
    )


def _scrolled_back(text):
    lines = text.splitlines(keepends=True)
    return "".join(lines[:-5] + lines[-9:])


PASTINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "prompts": lambda text: f"me@host:~$ ./run.sh [x]\n```\n{text}me@host:~$ exit\n```",
    "padded": _each_line(lambda line: line.ljust(260)),
    "coloured": _each_line(lambda line: f"\x1b[32m{line}\x1b[0m"),
    "from a build server": _each_line(lambda line: f"2025-01-02T03:04:05.1Z job-1 | {line}"),
    "quoted": _each_line(lambda line: f"> {line}"),
    "without dates": lambda text: text.replace(STAMP, ""),
    "each line twice": _each_line(lambda line: f"{line}\n{line}"),
    "scrolled back": _scrolled_back,
    "all twice": lambda text: text + text,
    "breaks lost": lambda text: text.replace(f"\n{STAMP}", f" {STAMP}"),
    "spaces collapsed": _each_line(lambda line: " ".join(line.split())),
    "wrapped at words": _each_line(lambda line: textwrap.fill(line, 90, break_on_hyphens=False)),
    **{f"cut at {width}": _cut(width, str) for width in (80, 97, 120)},
    **{f"cut at {width} and trimmed": _cut(width, str.rstrip) for width in (80, 111)},
}
