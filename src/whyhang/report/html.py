"""One self-contained page: no script, and nothing fetched."""

import jinja2
from markupsafe import Markup, escape

from whyhang.model import Diagnosis, Evidence
from whyhang.report.contents import gather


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
    """Sets what stands between backticks as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return escape(text)
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _fit(text: str, width_px: float) -> str:
    """SVG does not wrap. Its text is 13 px monospace, so a character takes about 8 px."""
    most, line = int(width_px / 7.9), " ".join(text.replace("`", "").split())
    return line if len(line) <= most else f"{line[: most - 1]}\N{HORIZONTAL ELLIPSIS}"
