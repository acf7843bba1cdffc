"""The one way of checking settings, whether they come from TOML, JSON or flags.

A schema is a subclass of `Settings`. `checked` fills it from a document, or raises one
`InputError` that names the setting at fault. Import this module late, as pydantic loads slowly.
"""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from posterity._core.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)

# What each of pydantic's kinds of error expected, by the first word of the kind's name.
_EXPECTED = {
    "bool": "true or false, without quotes",
    "dict": "a table",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a table",
    "number": "a number",
    "path": "a file's name",
    "string": "text in quotes",
    "tuple": "a list",
}


def _only_numbers(value: Any) -> Any:
    if isinstance(value, bool | str):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


WholeNumber = Annotated[int, BeforeValidator(_only_numbers)]
"""3 or 1e6, but not true or "3"."""

Number = Annotated[float, BeforeValidator(_only_numbers)]
"""3 or 0.5, but not true or "0.5"."""


class Settings(BaseModel):
    """A table of settings. Keys may be in any case, with - for _. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    hint: ClassVar[str] = ""  # what to add when a key is unknown

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, Mapping):
            return table
        known = [field.alias or name for name, field in cls.model_fields.items()]
        settings = {}
        for written, value in table.items():
            key = str(written).lower().replace("-", "_")
            if key in settings:
                raise InputError(f"{key} is given twice.")
            if key not in known and cls.model_config["extra"] == "forbid":
                close = difflib.get_close_matches(key, known, 1)
                hint = f"Did you mean {close[0]}?" if close else cls.hint
                fault = f"There is no setting {written!r}. {hint}".rstrip()
                raise InputError(f"{fault} The settings are: {', '.join(known)}.")
            settings[key] = value
        return settings

    def given(self, *names: str) -> dict[str, Any]:
        """The settings that were written, rather than left to default; or only those in `names`."""
        chosen = names or type(self).model_fields
        return {name: getattr(self, name) for name in chosen if name in self.model_fields_set}


def checked(schema: type[Schema], document: Any, source: object = None) -> Schema:
    """`document` as an instance of `schema`. The error names `source`, such as a file's path."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        message = _first_fault(error.errors(), document)
    raise InputError(message if source is None else f"In {source}: {message}")


def _first_fault(errors: list[ErrorDetails], document: Any) -> str:
    """A union fails once for each of its members. The one that got furthest says the most."""
    paths = [_path(error, document) for error in errors]
    path = max((path for path in paths if path[:1] == paths[0][:1]), key=len)
    faults = [error for error, other in zip(errors, paths, strict=True) if other == path]
    fault = next((error for error in faults if _expected(error) is None), faults[0])
    name = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
    if fault["type"] == "value_error":
        return f"{name}: {fault['ctx']['error']}" if name else str(fault["ctx"]["error"])
    if fault["type"] == "missing":
        return f"{name} is missing."
    name, value = name or "The document", reprlib.repr(fault["input"])
    if _expected(fault) is None:
        return f"{name} cannot be {value}. {fault['msg']}."
    expected = dict.fromkeys(filter(None, map(_expected, faults)))
    return f"{name} must be {' or '.join(expected)}, not {value}."


def _expected(error: ErrorDetails) -> str | None:
    if error["type"] == "literal_error":
        return str(error["ctx"]["expected"])
    return _EXPECTED.get(error["type"].partition("_")[0])


def _path(error: ErrorDetails, document: Any) -> tuple[int | str, ...]:
    """The keys and positions that lead to the fault, without the names of unions' members."""
    path: list[int | str] = []
    for key in error["loc"]:
        if isinstance(document, Mapping):
            table = {str(k).lower().replace("-", "_"): v for k, v in document.items()}
            table |= document
            if key in table:
                path.append(key)
                document = table[key]
        elif isinstance(document, list | tuple) and isinstance(key, int) and key < len(document):
            path.append(key)
            document = document[key]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)
