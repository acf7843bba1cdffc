"""Opening the files that a user names."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from posterity._core.errors import InputError

PathLike = str | os.PathLike[str]

_drafts: set[Path] = set()


def user_path(path: PathLike) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise on a name such as ~old.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def readable_file(path: PathLike) -> Path:
    """The absolute path of a file that can be read, or an error that says why it cannot."""
    file = user_path(path).absolute()
    try:
        if not stat.S_ISREG(file.stat().st_mode):
            raise InputError(f"Cannot read {path}: it is a folder or a pipe. Name a file.")
        file.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return file


def read_toml(path: PathLike) -> dict[str, Any]:
    import tomllib

    file = readable_file(path)
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None


@contextlib.contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` only once it is complete."""
    target = user_path(path)
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            with target.open("wb") as file:
                yield file
            return
        target = target.resolve()
        with _draft_beside(target) as draft:
            with draft.open("xb") as file:
                if target.exists():
                    target.open("r+b").close()  # renaming alone would override a read-only file
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _unwritable(path, error) from None


def create_file(path: PathLike, contents: bytes) -> None:
    """A new file for its owner alone. It appears whole or not at all, and replaces nothing."""
    target = user_path(path).absolute()
    try:
        with _draft_beside(target) as draft:
            draft.touch(0o600, exist_ok=False)
            with draft.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            target.hardlink_to(draft)  # unlike renaming, it fails if the name is taken
        if os.name == "posix":  # the name must outlast a power cut too
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise _unwritable(path, error) from None


@contextlib.contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".posterity-{secrets.token_hex(8)}")
    _drafts.add(draft)
    try:
        yield draft
    finally:
        _drafts.discard(draft)
        draft.unlink(missing_ok=True)


def _unwritable(path: PathLike, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror}. Name a file in a folder that you can write to."
    )


def discard_drafts() -> None:
    """Remove half-written files, before an exit that skips the usual cleaning up."""
    for draft in list(_drafts):
        with contextlib.suppress(OSError):
            draft.unlink()
