"""Opening the files that a user names, and the one rule for writing them.

An output replaces only our own earlier output of the same kind, unless it is forced, and it is
written whole or not at all.

An archive says in its header what it is. A table cannot, and a user's own may have the very same
columns, so we keep a record of the checksum of each one that we write, in the cache folder. A
table that was since edited or moved, or whose record is lost, counts as the user's.
"""

import codecs
import contextlib
import errno
import filecmp
import hashlib
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from posterity._core.errors import InputError

PathLike = str | os.PathLike[str]

_MAX_DEPTH = 32  # of TOML, which whatever reads or prints it walks by recursion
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
    """The document in a TOML file, which is UTF-8 or, as PowerShell writes it, UTF-16."""
    import tomllib

    file = readable_file(path)
    is_wide = file.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(file.read_text("utf-16" if is_wide else "utf-8-sig"))
        is_too_deep = _is_deeper(document, _MAX_DEPTH)
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise InputError(
            f"{path} nests lists or tables over {_MAX_DEPTH} deep. Check its brackets."
        )
    return document


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(part, depth - 1) for part in parts)


@contextlib.contextmanager
def output_path(
    path: PathLike,
    kind: str,
    *,
    force: bool = False,
    like: PathLike | None = None,
    kind_of: Callable[[Path], str | None] | None = None,
) -> Iterator[Path]:
    """Give a draft to write to, which then takes the place of `path` if nothing is lost by that.

    Args:
        path: where the user wants the output.
        kind: what it is, as a noun such as "policy".
        force: whether to replace any file.
        like: a file that the output derives from, whose permissions it takes.
        kind_of: reads a file's kind from its header, for a format that has one.
    """
    with atomic_path(path, like) as draft:
        yield draft
        if not draft.is_file():  # a pipe or a device, in which nothing can be lost
            return
        target = user_path(path).resolve()
        if target.exists() and target.stat().st_size and not force:
            is_ours = kind_of(target) == kind if kind_of else _is_recorded(target, kind)
            if not (is_ours or filecmp.cmp(target, draft, shallow=False)):
                raise refusal_to_replace(path, f"an earlier {kind} as posterity wrote it")
        if kind_of is None:
            _record(target, kind, draft)


def refusal_to_replace(path: PathLike, expected: str) -> InputError:
    return InputError(
        f"{path} already exists, and is not {expected}. Choose another name, or replace it with "
        "--force (in Python, force=True)."
    )


def checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _record(target: Path, kind: str, draft: Path) -> None:
    """Note that `draft` is about to become `target`. If that fails, the next write needs force."""
    with contextlib.suppress(OSError, InputError):
        record = _record_path(target, kind)
        record.parent.mkdir(parents=True, exist_ok=True)
        earlier = record.read_bytes().split() if record.exists() else []
        with atomic_path(record) as new:  # with the last one, in case the draft is never used
            new.write_bytes(b"\n".join([*earlier[-1:], checksum(draft).encode()]))


def _is_recorded(target: Path, kind: str) -> bool:
    try:
        recorded = _record_path(target, kind).read_bytes().split()
    except OSError:
        return False
    return checksum(target).encode() in recorded


def _record_path(target: Path, kind: str) -> Path:
    import platformdirs

    root = os.environ.get("POSTERITY_CACHE") or platformdirs.user_cache_dir("posterity")
    return Path(root, "outputs", hashlib.sha256(repr((str(target), kind)).encode()).hexdigest())


@contextlib.contextmanager
def atomic_path(path: PathLike, like: PathLike | None = None) -> Iterator[Path]:
    """Give a draft, which takes the place of `path`, whatever is there, once it is complete.

    It has the permissions of `like`, or else those of the file that it replaces.
    """
    target = user_path(path)
    with _writing(path):
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            yield target
            return
        target = target.resolve()
        if target.exists():
            target.open("r+b").close()  # renaming alone would override a read-only file
            like = like or target
        with draft_in(target.parent, is_private=like is not None) as draft:
            yield draft
            _flush(draft)
            if like is not None:
                _copy_permissions(user_path(like), draft)
            draft.replace(target)


def create_file(path: PathLike, contents: bytes) -> None:
    """A new file for its owner alone. It appears whole or not at all, and replaces nothing."""
    target = user_path(path).absolute()
    with _writing(path), draft_in(target.parent, is_private=True) as draft:
        draft.write_bytes(contents)
        _flush(draft)
        try:
            target.hardlink_to(draft)  # unlike renaming, it fails if the name is taken
        except OSError:  # or the disk has no hard links: then take the name first
            target.touch(0o600, exist_ok=False)
            draft.replace(target)
        if os.name == "posix":  # the name must outlast a power cut too
            _flush(target.parent, os.O_RDONLY)


@contextlib.contextmanager
def draft_in(folder: Path, *, is_private: bool = False) -> Iterator[Path]:
    """A new, empty, hidden file, which is removed afterwards unless it has been renamed."""
    draft = folder / f".posterity-{secrets.token_hex(8)}"
    _drafts.add(draft)
    try:
        draft.touch(0o600 if is_private else 0o666, exist_ok=False)
        yield draft
    finally:
        _drafts.discard(draft)
        with contextlib.suppress(OSError):
            draft.unlink()


def discard_drafts() -> None:
    """Remove half-written files, before an exit that skips the usual cleaning up."""
    for draft in list(_drafts):
        with contextlib.suppress(OSError):
            draft.unlink()


def _flush(path: Path, access: int = os.O_RDWR) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy_permissions(source: Path, draft: Path) -> None:
    """Its owner may always write it. What `source` grants its group is granted to no other."""
    wanted = source.stat()
    mode = stat.S_IMODE(wanted.st_mode) | stat.S_IWUSR
    if draft.stat().st_gid != wanted.st_gid:
        try:
            os.chown(draft, -1, wanted.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    with contextlib.suppress(OSError):  # some disks have no modes
        draft.chmod(mode)


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room" if is_full else "Name a file in a folder that you can write to"
        raise InputError(f"Cannot write {path}: {error.strerror}. {remedy}.") from None
