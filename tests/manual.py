"""Run the examples of the manual. As a script, it redraws the figures that pages show.

python tests/manual.py [PAGE ...]
"""

import contextlib
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from posterity.cli.app import run

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(python|sh)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def commands(block):
    """The arguments of each `posterity` line. Others, such as `make` and `pip`, only set up."""
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("posterity ")]


def run_examples(page):
    """In order, in the current folder. A block with a title is saved as a file of that name."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    sys.path.insert(0, str(Path.cwd()))
    for block in BLOCK.finditer(text):
        language, title, code = block.groups()
        if title:
            Path(title).write_text(code, encoding="utf-8")
        elif language == "python":
            above = "\n" * text.count("\n", 0, block.start(3))  # so that errors name the right line
            exec(compile(above + code, page, "exec"), namespace)
        else:
            for arguments in commands(code):
                assert run(arguments) == 0, shlex.join(arguments)


def figure_of(page):
    """The file that a page both draws and shows, if there is one."""
    name = f"{page.stem}.png"
    return name if f'savefig("{name}")' in page.read_text(encoding="utf-8") else None


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or filter(figure_of, PAGES):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run_examples(page)
            if figure := figure_of(page):
                shutil.copy(figure, page.parent)
