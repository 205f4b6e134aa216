"""The templates that sentences are written in.

`{name}` or `{name:form}` is a field: see `fields.py`. `{Name}` begins with a capital.
`[one|other]` is the first choice whose fields are all known, or else nothing.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from whyhang.wording.nouns import sentence

FIELD = re.compile(r"\{(\w+):?([^}]*)\}")
_CHOICE = re.compile(r"\[([^][]*)\]")


class Words(NamedTuple):
    """For one kind of fact. Lines of `shows` and `tries` are parted by line breaks."""

    says: str = ""
    """In the summary."""
    shows: str = ""
    """In the evidence."""
    tries: str = ""
    """In the next steps."""


def fill(template: str, field: Callable[[str, str], str | None]) -> str:
    """Values go in last, so a job's own text is never read as a template."""

    def choose(choice: re.Match[str]) -> str:
        options = choice[1].split("|")
        return next((o for o in options if all(field(n.lower(), f) is not None for n, f in FIELD.findall(o))), "")

    def value(match: re.Match[str]) -> str:
        text = field(match[1].lower(), match[2]) or ""
        return sentence(text) if match[1][0].isupper() else text

    return FIELD.sub(value, _CHOICE.sub(choose, template))
