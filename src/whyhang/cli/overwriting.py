"""Refusing, before any work, an output that would replace something that the command reads."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from whyhang.model import InputError
from whyhang.model.storage import MAGIC, is_appended_to

_HEAD_BYTES = 1024
"""How much of a file is read to recognise one of our own."""
_OUR_OUTPUT = re.compile(
    rb'\{\s*"format": \d+,\s*"verdict": |## whyhang: |# HELP whyhang_|\s*<!doctype html>.*<title>whyhang: ', re.S
)
"""The start of a JSON, Markdown, metrics or HTML report."""
_BETWEEN_PATHS = re.compile(r"""[\s=,:;<>|&@'"]+""")
"""What separates paths within one argument, as in `--config=a.json` or in the text of `sh -c`."""
STDIN = Path("/dev/stdin")


def check_outputs(
    outputs: Mapping[str, Path | None], inputs: Iterable[Path | None], perhaps_read: Iterable[Path] = ()
) -> None:
    """Raise InputError if an output would replace an input, saved evidence or another output.

    `outputs` is by option. Of the files `perhaps_read`, an earlier report of ours may be replaced.
    """
    files = {option: path for option, path in outputs.items() if path and not is_appended_to(path)}
    if not files:
        return
    taken = {_identity(path): f"the input {path}" for path in inputs if path}
    at_stake = {_identity(path) for path in files.values() if _holds_foreign_data(path)}
    if at_stake:
        for path in perhaps_read:
            identity = _identity(path)
            if identity in at_stake:
                taken.setdefault(identity, f"the input {os.path.realpath(path)}")
    for option, path in files.items():
        what = "saved evidence" if _head(path).startswith(MAGIC) else taken.get(_identity(path))
        if what:
            raise InputError(f"{option} {path} would write over {what}: give it another file.")
        taken[_identity(path)] = f"the output of {option}"


def files_named_in(command: Sequence[str], directory: str = "") -> Iterable[Path]:
    """Yield each argument, and each part of one, that could be a path."""
    for word in command:
        for part in (word, *_BETWEEN_PATHS.split(word)):
            if part:
                yield Path(directory, part)


def _identity(path: Path) -> object:
    """Return a value that is equal for a file and its links, both hard and symbolic."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _holds_foreign_data(path: Path) -> bool:
    """Whether the file holds something other than a report of ours."""
    head = _head(path)
    return bool(head) and not _OUR_OUTPUT.match(head)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(_HEAD_BYTES)
    except OSError:
        return b""
