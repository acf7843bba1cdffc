"""Compiled code on disk. Each process runs a copy of `_core` in a package of tiny kernels."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, Protocol

import pytest

from posterity._core import cache, jit

CALLEE = """
from posterity._core.jit import kernel

@kernel
def number():
    return {}
"""
CALLER = """
from typing import NamedTuple

from posterity._core.jit import kernel
from posterity.callee import number

class Ours(NamedTuple):
    value: int

@kernel(open_to_users=True)
def total(component):
    return component.value + number()
"""
USE_OURS = "from posterity.caller import *; print(total(Ours(10)))"


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "posterity"
    shutil.copytree(Path(jit.__file__).parent, folder / "_core")
    (folder / "__init__.py").touch()
    (folder / "callee.py").write_text(CALLEE.format(1))
    (folder / "caller.py").write_text(CALLER)
    return folder


def process(package, code, cache="cache"):
    """What `code` prints, and whether it said that it was compiling."""
    scratch = package.parent
    variables = {"POSTERITY_CACHE": str(scratch / cache), "TMPDIR": str(scratch)}
    done = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=scratch,
        env=os.environ | variables | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), "Compiling" in done.stderr


@pytest.mark.slow
def test_code_is_kept_until_a_callee_in_another_file_changes(package):
    assert process(package, USE_OURS) == ("11", True)
    assert process(package, USE_OURS) == ("11", False)
    (package / "callee.py").write_text(CALLEE.format(2))
    assert process(package, USE_OURS) == ("12", True)
    assert not list(package.rglob("*.nb[ic]"))


@pytest.mark.slow
def test_an_edit_to_a_file_that_a_kernel_does_not_import_keeps_its_code(package):
    process(package, USE_OURS)
    (package / "other.py").write_text("from posterity.caller import total")
    assert process(package, USE_OURS) == ("11", False)


@pytest.mark.slow
def test_code_follows_the_file_of_an_arguments_class(package):
    part = "from typing import NamedTuple\nclass Part(NamedTuple):\n    {}: int\n    {}: int"
    use = "from posterity.caller import *; from posterity.part import *; print(total(Part(10, 20)))"
    for fields, printed in ((("value", "other"), "11"), (("other", "value"), "21")):
        (package / "part.py").write_text(part.format(*fields))
        assert process(package, use) == (printed, True)


def test_an_unknown_numba_does_without_the_quicker_compiler(package):
    code = f"import sys, posterity._core.jit as j; j._TESTED_NUMBA = (0, 0), (0, 0); {USE_OURS}"
    code += "; print('posterity._core.linking' in sys.modules)"
    assert process(package, code) == ("11\nFalse", True)


@pytest.mark.slow
def test_a_users_class_stays_out_of_the_cache(package):
    theirs = package.parent / "theirs.py"
    theirs.write_text("import typing\nclass Theirs(typing.NamedTuple):\n    value: int")
    both = f"{USE_OURS}; from theirs import Theirs; print(total(Theirs(20)))"
    assert process(package, both) == ("11\n21", True)
    theirs.unlink()
    assert process(package, USE_OURS) == ("11", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda code: code[:100],
        lambda code: code[:2000] + bytes(512) + code[2512:],
        lambda code: bytes([code[0] ^ 1]) + code[1:],
    ],
    ids=["cut short", "zeros", "a flipped bit"],
)
def test_a_damaged_cache_is_replaced(package, damage):
    process(package, USE_OURS)
    (file,) = package.parent.glob("cache/kernels/*")
    file.write_bytes(damage(file.read_bytes()))
    assert process(package, USE_OURS) == ("11", True)
    assert process(package, USE_OURS) == ("11", False)


def test_a_cache_that_cannot_be_written_is_done_without(package):
    (package.parent / "file").touch()  # unlike permissions, this stops root too
    before = set(package.parent.rglob("*"))
    assert process(package, USE_OURS, cache="file/cache") == ("11", True)
    assert set(package.parent.rglob("*")) == before


def test_numbas_switch_leaves_kernels_as_python(package, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert process(package, USE_OURS) == ("11", False)


def test_two_classes_of_one_name_keep_their_own_code():
    @jit.compiled_protocol
    class Answering(Protocol):
        def answer_of_a_test(self): ...

    @jit.kernel(open_to_users=True)
    def ask(nested):
        return nested[0].answer_of_a_test()

    def notebook_cell(answer):
        class Component(NamedTuple):
            unused: int

            def answer_of_a_test(self):
                return answer

        return (Component(0),)

    first, second = notebook_cell(1), notebook_cell(2)
    assert [ask(first), ask(second), ask(first)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("days_old", "kept"), [([0.1, 2, 3, 4, 5, 6], 4), ([0.1, 0.2, 0.3, 0.4, 0.5, 6], 5), ([90], 1)]
)
def test_pruning_keeps_the_newest_and_any_in_use(tmp_path, monkeypatch, days_old, kept):
    monkeypatch.setattr(cache, "_FILES_KEPT", 4)
    for index, days in enumerate(days_old):
        (tmp_path / str(index)).touch()
        os.utime(tmp_path / str(index), (time.time() - days * 86_400,) * 2)
    cache.prune(tmp_path)
    assert {int(file.name) for file in tmp_path.iterdir()} == set(range(kept))


@pytest.mark.slow
def test_a_users_kernel_stays_out_of_the_cache(package):
    for number in ("1", "2"):
        (package.parent / "theirs.py").write_text(CALLEE.format(number))
        assert process(package, "import theirs; print(theirs.number())") == (number, False)


@pytest.mark.slow
def test_a_module_that_is_edited_before_its_import_is_compiled_afresh(package):
    process(package, USE_OURS)
    edit = f"open({str(package / 'callee.py')!r}, 'w').write({CALLEE.format(2)!r})"
    assert process(package, f"import posterity._core.cache; {edit}; {USE_OURS}")[0] == "12"
