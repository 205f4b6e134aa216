"""The live table of `attach --watch`."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from whyhang.model import DescribedGroup, Diagnosis
from whyhang.report.findings import verdict_word
from whyhang.report.text import printable

_COLUMNS = ("who", "state", "place", "step")


def rank_table(rows: Sequence[tuple[DescribedGroup, int | None]], diagnosis: Diagnosis | None) -> Table:
    """Return a table of each rank's state and step. `diagnosis` is None until there is one."""
    table = Table(*_COLUMNS, box=None, caption=_text(_caption(diagnosis)), caption_justify="left", expand=True)
    is_hung = diagnosis is not None and diagnosis.verdict == "hung"
    for group, step in rows:
        place = f"{group.at.place} {group.at.function}" if group.at else ""
        cells = [group.label, group.doing, place, "" if step is None else f"{step:,}"]
        style = "red" if is_hung and group.is_root_cause else None
        table.add_row(*map(_text, cells), style=style)
    return table


def _caption(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "Watching; Ctrl-C ends this, and not the job."
    caption = f"{verdict_word(diagnosis)}."
    if diagnosis.findings:
        caption += f" {diagnosis.findings[0].summary}"
    return caption


def _text(text: str) -> Text:
    """Return a job's text in a form that rich does not read as markup."""
    return Text(printable(text))
