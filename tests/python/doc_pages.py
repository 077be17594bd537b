"""The examples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def languages_of(page):
    return {block[1] for block in _BLOCK.finditer(PAGES[page].read_text())}


def blocks_of(page, language):
    found = [x[2] for x in _BLOCK.finditer(PAGES[page].read_text()) if x[1] == language]
    assert found, f"{page} has no example in {language}"
    return found


def script_of(page, language):
    """Every other line is blanked, so that an error gives the page's line numbers."""
    text, script = PAGES[page].read_text(), ""
    for block in _BLOCK.finditer(text):
        if block[1] == language:
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    assert script, f"{page} has no example in {language}"
    return script


def run_python(page, given=None, edit=str):
    """Runs the page's blocks in order, as one script, and returns its names."""
    names = {"__name__": "__main__", **(given or {})}
    exec(compile(edit(script_of(page, "python")), PAGES[page], "exec"), names)
    return names
