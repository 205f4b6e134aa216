"""Making a report fit to post: no secrets, no home paths, no control characters."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from whyhang.model import Evidence
from whyhang.model.secrets import known_secrets, scrub
from whyhang.report.text import printable

Value = TypeVar("Value")

_MAX_CHARACTERS = 2000
_WORD = r"[\w.@+-]"
_HOME = re.compile(rf"(?:(?:/{_WORD}+){{0,3}}/(?:homes?\d*|[Uu]sers)/(?P<user>{_WORD}+)|(?<!{_WORD})/root(?![\w-]))")


def make_cleaner(evidence: Evidence) -> Callable[[str], str]:
    commands = {evidence.command, *(process.command for process in evidence.processes[:64])}
    secrets = {secret for command in commands for secret in known_secrets(os.environ, command)}
    # A value that was hidden when the evidence was saved must not be hidden again, inside its own marker.
    known = sorted((secret for secret in secrets if "<hidden>" not in secret), key=len, reverse=True)
    home = os.path.expanduser("~").rstrip("/")
    places = " ".join([evidence.directory or "", *(word[:_MAX_CHARACTERS] for words in commands for word in words)])
    users = {match["user"] for match in _HOME.finditer(places)} | {os.path.basename(home)}
    names = "|".join(re.escape(user) for user in users if user and user != "root")

    @functools.cache
    def clean(text: str) -> str:
        # Cut with room to spare before searching, and exactly afterwards, so that no cut leaves half a secret.
        text = scrub(text[: 4 * _MAX_CHARACTERS], known)
        if home:
            text = re.sub(rf"(?<!{_WORD}){re.escape(home)}(?![\w-])", "~", text)
        text = _HOME.sub("~", text)
        if names:  # As in /scratch/alice/run.
            text = re.sub(rf"(?<=/)(?:{names})(?![\w.-])", "<user>", text)
        return printable(text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}...")

    return clean


def clean_all(value: Value, clean: Callable[[str], str]) -> Value:
    """A copy with every string cleaned, however deep in records and tuples."""

    def visit(part: Any) -> Any:
        if isinstance(part, str):
            return clean(part)
        if isinstance(part, tuple | list):
            return tuple(map(visit, part))
        if isinstance(part, msgspec.Struct):
            return type(part)(*map(visit, msgspec.structs.astuple(part)))
        return part

    cleaned: Value = visit(value)
    return cleaned
