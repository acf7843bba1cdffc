"""The public interface is typed and documented, and its docstrings' examples run."""

import doctest
import inspect
import re
from functools import cached_property

import pytest

import posterity as po

# These pass on the options of a named agent or environment, or of the model that they make.
WITH_OPTIONS = {
    "agent",
    "environment",
    "Fit.agent",
    "from_gymnasium",
    "load_agent",
    "recipe",
    "Study.create",
}
MAIN = ("agent", "compare", "evaluate", "fit", "infer", "plan", "play", "solve")


def public():
    """Each public name, and each public member of a public class."""
    for name in po.__all__:
        yield name, (found := getattr(po, name))
        for owner in found.__mro__ if inspect.isclass(found) else ():
            for member, value in vars(owner).items():
                is_ours = owner.__module__.startswith("posterity") and not member.startswith("_")
                is_first = inspect.getattr_static(found, member) is value
                kinds = property, cached_property, classmethod, staticmethod
                if is_ours and is_first and (inspect.isfunction(value) or isinstance(value, kinds)):
                    yield f"{name}.{member}", getattr(found, member)


PUBLIC = dict(public())


def parameters():
    for name, found in PUBLIC.items():
        if callable(found) and not (inspect.isclass(found) and issubclass(found, Exception)):
            for parameter in inspect.signature(found).parameters.values():
                if parameter.name not in ("self", "cls") and not parameter.name.startswith("_"):
                    yield name, parameter


def test_every_public_name_has_a_docstring():
    def is_written(name, found):
        return (text := inspect.getdoc(found)) and not text.startswith(f"{name}(")

    assert [name for name, found in PUBLIC.items() if not is_written(name, found)] == []


def test_every_parameter_has_a_real_type():
    vague = [
        f"{name}({parameter.name})"
        for name, parameter in parameters()
        if parameter.kind != parameter.VAR_KEYWORD
        and re.fullmatch(r"(typing\.)?Any|<class 'inspect._empty'>", str(parameter.annotation))
    ]
    assert vague == []


def test_no_option_hides_among_keywords():
    hiding = {name for name, parameter in parameters() if parameter.kind == parameter.VAR_KEYWORD}
    assert hiding <= WITH_OPTIONS


@pytest.mark.parametrize("name", MAIN)
def test_the_main_functions_say_what_they_return_and_show_how(name):
    text = inspect.getdoc(PUBLIC[name])
    assert [part for part in ("Returns:", "Example:", "References:") if part not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, found in PUBLIC.items() if ">>>" in (found.__doc__ or "")]
)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"po": po}, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
