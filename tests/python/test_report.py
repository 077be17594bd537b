"""`burnish report` in a browser, and names that try to be more than text."""

import csv
import json
import shutil
from pathlib import Path

import onnx
import pytest

from command_line import BRIEFLY, call, json_of
from quantizable import RESIDUAL
from trtexec_logs import log

pytestmark = pytest.mark.usefixtures("scratch")

NAMES = {
    "/narrow": "</script><img src=x onerror=\"document.title='taken'\"><!--",
    "/main": '=HYPERLINK("x","y"),\'z\'',
    "/again": "<svg/onload=alert(1)> &amp; {data} \\ \u2028 caf\u00e9",
    "/last": "@first\n&&&& PASSED \x1b[31m",
}


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1400,1200"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def show(browser, name):
    browser.get(Path(name).absolute().as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def listed(browser):
    script = (
        "return [...document.querySelectorAll('tr:not([hidden]) td.name')].map(x => x.textContent)"
    )
    return browser.execute_script(script)


def sort_by(browser, title):
    next(button for button in find(browser, "th button") if button.text == title).click()


@pytest.fixture
def profile():
    model = onnx.ModelProto.FromString(RESIDUAL.SerializeToString())
    for node in model.graph.node:
        node.name = NAMES.get(node.name, node.name)
    onnx.save(model, "m.onnx")
    text = call(f"profile m.onnx --device cpu {BRIEFLY} --json --csv m.csv --trace m.trace").stdout
    Path("<b>.json").write_text(text)
    return json.loads(text)


def test_a_profiles_page(browser, profile):
    call("report <b>.json -o page.html")
    show(browser, "page.html")
    layers = profile["layers"]
    names = [layer["name"] for layer in layers]
    assert listed(browser) == names
    assert len(find(browser, "#times g")) == len(find(browser, "#graph .node")) == len(layers)
    assert len(find(browser, "#graph .edge")) == sum(len(x["producers"]) for x in layers)
    assert len(find(browser, "#roofline circle")) == sum(x["flops"] > 0 for x in layers)

    by_time = [x["name"] for x in sorted(layers, key=lambda layer: -layer["ms"])]
    sort_by(browser, "Time (ms)")
    assert listed(browser) == by_time
    sort_by(browser, "Time (ms)")
    assert listed(browser) == by_time[::-1]
    find(browser, "#filter")[0].send_keys("hyperlink")
    assert listed(browser) == [NAMES["/main"]]

    for node, name in zip(find(browser, "#times g"), names, strict=True):
        node.click()
        assert find(browser, "#detail b")[0].get_property("textContent") == name
        assert len(find(browser, "#graph .picked")) == 1
    assert browser.title == "<b>.json"
    assert (len(find(browser, "script")), find(browser, "img, [onload], h1 *")) == (2, [])


def test_a_diffs_page(browser, profile):
    later = json.loads(json.dumps(profile))
    later["compute"] = {"median_ms": 2 * profile["compute"]["median_ms"], "spread_ms": 0}
    later["facts"]["Device"] = "<i>other</i>"
    slowed = next(x for x in later["layers"] if NAMES["/narrow"] in x["sources"])
    slowed["ms"] += 1
    Path("later.json").write_text(json.dumps(later))
    Path("diff.json").write_text(call("diff <b>.json later.json --json", (0, 1)).stdout)
    for sources in ("<b>.json later.json", "diff.json"):
        call(f"report {sources} -o page.html")
        show(browser, "page.html")
        assert listed(browser)[0] == slowed["name"]
        assert "+100.0%" in find(browser, "#figures")[0].text
        assert find(browser, "#facts dd")[0].text.endswith("<i>other</i>")
        assert len(find(browser, "#graph .node")) == len(later["layers"])
        assert find(browser, "img, i") == []


def test_the_page_of_a_log_says_what_it_cannot_show(browser):
    Path("a.log").write_text(log("8.6", 3, {"a + b": 1.0, "c": 2.0}))
    Path("b.log").write_text(log("8.6", 3))
    call("report a.log -o page.html")
    show(browser, "page.html")
    assert listed(browser) == ["a + b", "c"]
    assert "does not say" in find(browser, "#roofline")[0].text
    call("report a.log b.log -o page.html")
    show(browser, "page.html")
    assert "no times for single layers" in find(browser, "main")[0].text


def test_names_stay_text_in_every_other_file(profile):
    sources = {source for layer in profile["layers"] for source in layer["sources"]}
    assert sources >= set(NAMES.values())
    events = json.loads(Path("m.trace").read_text())["traceEvents"]
    assert NAMES["/main"] in [event["name"] for event in events]
    json_of("diff <b>.json <b>.json --csv diff.csv")
    for name in ("m.csv", "diff.csv"):
        with open(name, newline="") as file:
            cells = [row["name"] for row in csv.DictReader(file)]
        assert len(cells) == len(profile["layers"])
        assert "'" + NAMES["/main"] in cells
        assert not any(cell.startswith(("=", "@")) for cell in cells)

    flags = "--duration=0 --dumpProfile --dumpLayerInfo --exportProfile=p.json"
    lines = call(f"trtexec --onnx=m.onnx --device=cpu {flags}").stdout.split("\n")
    assert sum(line.startswith("&&&&") for line in lines) == 2
    assert NAMES["/main"] in [entry.get("name") for entry in json.loads(Path("p.json").read_text())]
    assert "\x1b" not in call("profile <b>.json").stdout + call("inspect m.onnx --layers").stdout
