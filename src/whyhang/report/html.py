"""One self-contained page: no script, and nothing fetched."""

import jinja2
from markupsafe import Markup, escape

from whyhang.model import Diagnosis, Evidence
from whyhang.report.contents import gather

_CHARACTER_WIDTH_PX = 7.9
"""The width of a character of the pictures' text, which is 13 px monospace."""


def render_html(evidence: Evidence, diagnosis: Diagnosis) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("whyhang.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=_prose, fit=_fit)
    return environment.get_template("page.html").render(report=gather(evidence, diagnosis))


def _prose(text: str) -> Markup:
    """Escape a sentence, and set what stands between backticks as code."""
    has_unpaired_backtick = text.count("`") % 2 == 1
    if has_unpaired_backtick:
        return escape(text)
    parts = []
    for index, part in enumerate(text.split("`")):
        is_code = index % 2 == 1
        parts.append(Markup("<code>{}</code>").format(part) if is_code else escape(part))
    return Markup().join(parts)


def _fit(text: str, width_px: float) -> str:
    """Cut a text to one line of this width, since SVG does not wrap."""
    most = int(width_px / _CHARACTER_WIDTH_PX)
    line = " ".join(text.replace("`", "").split())
    if len(line) <= most:
        return line
    return f"{line[: most - 1]}\N{HORIZONTAL ELLIPSIS}"
