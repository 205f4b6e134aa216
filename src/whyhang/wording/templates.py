"""Rendering of the Jinja2 templates that sentences are written in.

A variable that does not exist raises an error. One that exists, but that the fact at hand lacks, is false and renders
as nothing, so `{{ ranks or "a rank" }}` works. The filters here pass such a value through. A job's own text only ever
goes in as a value, and is never read as a template.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from whyhang.model.quantities import duration
from whyhang.wording import nouns

if TYPE_CHECKING:
    import jinja2


def render(template: str, context: object) -> str:
    """Render a template whose variables are attributes of `context`. Only those that it names are computed."""
    if _is_plain_text(template):
        return template
    values = {name: getattr(context, name) for name in variables_of(template)}
    return _compile(template).render(values)


@functools.cache
def variables_of(template: str) -> frozenset[str]:
    """Return the names of the variables that a template uses."""
    if _is_plain_text(template):
        return frozenset()
    from jinja2 import nodes

    tree = environment().parse(template)
    return frozenset(node.name for node in tree.find_all(nodes.Name))


@functools.cache
def environment() -> "jinja2.Environment":
    """Return the environment of all sentences. Jinja2 is imported here, since a healthy job needs none of them."""
    import jinja2

    created = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=_as_output, autoescape=False)
    created.filters.update(_FILTERS)
    return created


@functools.cache
def _compile(template: str) -> "jinja2.Template":
    return environment().from_string(template)


def _is_plain_text(template: str) -> bool:
    return "{" not in template


def _as_output(value: object) -> object:
    """Return what `{{ value }}` prints: nothing for None, and a number without decimals."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return f"{value:.0f}"
    return value


def _capfirst(value: object) -> str | None:
    """Begin with a capital. Jinja's own `capitalize` would put the rest in lower case."""
    return nouns.capitalise_first(str(value)) if value else None


def _with_article(noun: str | None) -> str | None:
    """Turn `all_reduce` into "an all_reduce"."""
    return nouns.with_article(noun) if noun else None


def _lower(text: str | None) -> str | None:
    """Put in lower case. Jinja's own `lower` would turn None into "none"."""
    return text.lower() if text else None


def _by_count(subject: nouns.Counted, singular: str, plural: str) -> str | None:
    """Choose the words that fit the number of `subject`, as in `ranks | by_count("its GPU", "their GPUs")`."""
    if not subject:
        return None
    return singular if subject.count == 1 else plural


def _with_verb(subject: nouns.Counted, singular: str, plural: str) -> str | None:
    """Add the verb that fits: `ranks | with_verb("is", "are")` gives "rank 1 is" or "ranks 1-3 are"."""
    return f"{subject} {_by_count(subject, singular, plural)}" if subject else None


def _hex(number: float | None) -> str | None:
    return None if number is None else f"{int(number):x}"


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else duration(seconds)


_MAX_DIGITS = 29
"""Saved evidence may hold any text where a number belongs. This is the bound of `Event.number`."""


def _duration_from_ms(milliseconds: str | None) -> str | None:
    """Turn an event's count of milliseconds into a duration."""
    if milliseconds is None:
        return None
    is_a_number = milliseconds.removeprefix("-").isdecimal() and len(milliseconds) <= _MAX_DIGITS
    return duration(int(milliseconds) / 1000 if is_a_number else 0)


_FILTERS: dict[str, Callable[..., str | None]] = {
    "capfirst": _capfirst,
    "with_article": _with_article,
    "lower": _lower,
    "by_count": _by_count,
    "with_verb": _with_verb,
    "hex": _hex,
    "duration": _duration,
    "duration_from_ms": _duration_from_ms,
}
