"""The live table of `attach --watch`."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from whyhang.model import DescribedGroup, Diagnosis
from whyhang.report.contents import verdict_word
from whyhang.report.text import printable


def rank_table(rows: Sequence[tuple[DescribedGroup, int | None]], diagnosis: Diagnosis | None) -> Table:
    """`diagnosis` is None until there is one."""
    caption = "Watching; Ctrl-C ends this, and not the job."
    if diagnosis:
        caption = " ".join([f"{verdict_word(diagnosis)}.", *(finding.summary for finding in diagnosis.findings[:1])])
    table = Table(
        "who", "state", "place", "step", box=None, caption=_text(caption), caption_justify="left", expand=True
    )
    is_stuck = diagnosis is not None and diagnosis.verdict == "hung"
    for state_group, step in rows:
        place = f"{state_group.at.place} {state_group.at.function}" if state_group.at else ""
        cells = (state_group.label, state_group.doing, place, "" if step is None else f"{step:,}")
        table.add_row(*map(_text, cells), style="red" if is_stuck and state_group.is_root_cause else None)
    return table


def _text(text: str) -> Text:
    return Text(printable(text))
