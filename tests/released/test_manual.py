"""The examples of the released manual still run, a page at a time, in a scratch folder."""

import re
import sys
from pathlib import Path

import pytest
from released.command_line import posterity

MANUAL = Path(__file__).with_name("manual.txt")
TEXT = MANUAL.read_text(encoding="utf-8")
PAGE = re.compile(r"^=== (\S+)\n(.*?)(?=^=== |\Z)", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(PAGE.finditer(TEXT)), ids=lambda page: page[1])
def test_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(TEXT, *page.span(2)):
        language, code = block.groups()
        if language == "python":
            above = "\n" * TEXT.count("\n", 0, block.start(2))  # so that errors name the right line
            exec(compile(above + code, MANUAL, "exec"), namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("posterity "):
                    posterity(line.removeprefix("posterity "))
