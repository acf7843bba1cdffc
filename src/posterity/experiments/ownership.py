"""Which modules and files are the user's own, and not a library's or the system's."""

import site
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from posterity._core.cache import cache_folder

_SYSTEM = ("/etc", "/proc", "/sys", "/usr/lib", "/usr/share", "/usr/local/share", "/System")


def is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "posterity"


def is_users_module(name: str | None) -> bool:
    """Whether it is a script, a notebook or a file of the user's, and not an installed library."""
    if name is None or is_ours(name):
        return False
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and not _is_installed(name, file)


@lru_cache(maxsize=10_000)
def is_users_file(path: str) -> bool:
    """Whether it is no part of the system, a cache or an installed library. `path` is absolute.

    Nor are hidden files, in which libraries keep their settings and the user's passwords.
    """
    file = Path(path)
    hidden = [part for part in (file, *file.parents) if part.name.startswith(".")]
    projects = [Path.cwd(), *(folder for folder in file.parents if str(folder) in sys.path)]
    others = [
        folder
        for folder in (*hidden, *map(Path, _SYSTEM), platformdirs.user_cache_path())
        if not any(project.is_relative_to(folder) for project in projects)
    ]
    others += [cache_folder().absolute(), Path(__file__).parents[1], *map(Path, _library_folders())]
    return not (
        any(map(file.is_relative_to, others))
        or file.parent.suffix in (".dist-info", ".egg-info")
        or any(
            file.parts[len(folder.parts)] in _installed_in(folder.parts)
            for folder in file.parents
            if str(folder) in sys.path
        )
    )


def pickled_with_code(value: Any) -> bytes:
    """For a worker. It holds the user's own code as it now is, and not just its name."""
    import cloudpickle

    registered = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [
        module
        for name, module in list(sys.modules.items())
        if is_users_module(name)
        and getattr(module, "__name__", "") == name
        and name not in registered
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_installed(module: str, file: str) -> bool:
    """In one of Python's own folders, or put by an installer anywhere else on the path."""
    if file.startswith(_library_folders()):
        return True
    depth = module.count(".") + file.endswith("__init__.py")
    parts = Path(file).parts
    return len(parts) > depth + 1 and parts[-depth - 1] in _installed_in(parts[: -depth - 1])


@cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


@cache
def _installed_in(folder: tuple[str, ...]) -> set[str]:
    """The files and packages of a folder that an installer's records list."""
    records = Path(*folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_text("utf-8").splitlines())
    return {line.partition(",")[0].partition("/")[0] for line in lines}
