"""Making a report fit to post: no secrets, no home paths, no control characters."""

import functools
import os
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import msgspec

from whyhang.model import Evidence
from whyhang.model.secrets import known_secrets, scrub
from whyhang.model.text import whole_words
from whyhang.report.text import printable

Value = TypeVar("Value")
_Command = tuple[str, ...]

_MAX_CHARACTERS = 2000
"""The length to which each string of a report is cut."""
_SEARCHED_CHARACTERS = 4 * _MAX_CHARACTERS
"""How much of a string is searched for secrets. It is more than is kept, so that no cut leaves half a secret."""
_MAX_PROCESSES = 64
"""How many processes' commands are searched for the values of secrets, and for users' names."""

_WORD = r"[\w.@+-]"
_HOME = re.compile(rf"(?:(?:/{_WORD}+){{0,3}}/(?:homes?\d*|[Uu]sers)/(?P<user>{_WORD}+)|(?<!{_WORD})/root(?![\w-]))")


def make_cleaner(evidence: Evidence) -> Callable[[str], str]:
    """Return a function that cleans any text from this evidence."""
    commands = {evidence.command, *(process.command for process in evidence.processes[:_MAX_PROCESSES])}
    secrets = _secrets(commands)
    home = os.path.expanduser("~").rstrip("/")
    any_user = "|".join(re.escape(user) for user in _user_names(evidence.directory, commands, home))

    @functools.cache
    def clean(text: str) -> str:
        text = scrub(text[:_SEARCHED_CHARACTERS], secrets)
        if home:
            text = re.sub(rf"(?<!{_WORD}){re.escape(home)}(?![\w-])", "~", text)
        text = _HOME.sub("~", text)
        if any_user:  # As in /scratch/alice/run.
            text = re.sub(rf"(?<=/)(?:{any_user})(?![\w.-])", "<user>", text)
        if len(text) > _MAX_CHARACTERS:
            text = whole_words(text, _MAX_CHARACTERS)
        return printable(text)

    return clean


def _secrets(commands: Collection[_Command]) -> list[str]:
    """Return the values of the secrets in the commands and in our environment, the longest first."""
    secrets = {secret for command in commands for secret in known_secrets(os.environ, command)}
    # A value that was hidden when the evidence was saved must not be hidden again, inside its own marker.
    return sorted((secret for secret in secrets if "<hidden>" not in secret), key=len, reverse=True)


def _user_names(directory: str | None, commands: Collection[_Command], home: str) -> set[str]:
    """Return the owners of the home folders that the job names, and of our own."""
    paths = [directory or ""]
    for command in commands:
        paths.extend(word[:_MAX_CHARACTERS] for word in command)
    users = {match["user"] for match in _HOME.finditer(" ".join(paths))}
    users.add(os.path.basename(home))
    return {user for user in users if user and user != "root"}


def clean_all(value: Value, clean: Callable[[str], str]) -> Value:
    """Return a copy with every string cleaned, however deep in records and tuples."""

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
