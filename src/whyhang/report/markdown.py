"""A bug report to paste into an issue."""

import re
from collections.abc import Iterable, Iterator, Sequence

from whyhang.model import Diagnosis, Evidence
from whyhang.report.contents import Account, Contents, gather
from whyhang.report.folding import Fold
from whyhang.report.timeline import Cell, Timeline

_MAX_CHARACTERS = 60_000
"""GitHub takes 65,536 in one comment."""
_CODE = re.compile(r"`([^`]+)`|((?<!\S)[^\s`]*(?:@\w|#\d|://|www\.|\$|:[a-z_]+:)[^\s`]*)")
"""What the text itself quotes, and words that a tracker would turn into a mention, a link or a formula."""
_MARKUP = re.compile(r"[\\`*\[\]<>&~|]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]")


def render_markdown(evidence: Evidence, diagnosis: Diagnosis) -> str:
    contents = gather(evidence, diagnosis)
    ending = [
        "### Environment",
        _table(("", ""), ([_prose(name), _code(value)] for name, value in contents.environment)),
    ]
    room = _MAX_CHARACTERS - sum(map(len, ending))
    blocks = []
    for block in _blocks(contents):
        room -= len(block) + 2
        if room < 0:
            blocks.append("The rest was too long to post; `--html` has all of it.")
            break
        blocks.append(block)
    return "\n\n".join([*blocks, *ending]) + "\n"


def _blocks(contents: Contents) -> Iterator[str]:
    yield f"## whyhang: {_prose(contents.headline)}"
    for place, finding in enumerate(contents.findings):
        yield f"{'### Also: ' if place else '### '}{_prose(finding.title)} ({finding.confidence})"
        yield from _finding(finding)
    if contents.stragglers:
        yield from ("### What slows it down", _list(contents.stragglers))
    if contents.notes:
        yield from ("### Worth knowing", _list(contents.notes))
    if state_groups := contents.state_groups:
        rows = (
            [
                f"**{_prose(state_group.label)}**" if state_group.is_root_cause else _prose(state_group.label),
                _prose(state_group.doing),
                _code(state_group.at.place) if state_group.at else "",
                _prose("; ".join(state_groups[other].label for other in state_group.waits_for)),
            ]
            for state_group in state_groups
        )
        yield from ("### Who waits for whom", _table(("Who", "Doing", "Where", "Waits for"), rows))
        yield from _more(contents.more_state_groups)
    if contents.timeline:
        yield from _timeline(contents.timeline)
    if contents.checks:
        checks = (f"{check.status}: {check.finding} {check.remedy}" for check in contents.checks)
        yield from ("### Machine checks", _list(checks))
    if contents.gaps:
        yield from ("### Not seen", _list(f"{gap.what}: {gap.why.rstrip('.')}. {gap.remedy}" for gap in contents.gaps))
    if contents.errors:
        yield from ("### Errors", *map(_fold, contents.errors), *_more(contents.more_errors))
    if contents.stacks:
        yield "### Stacks, innermost call first"
        yield from (_fold(fold) for fold in contents.stacks if not fold.background)
        if background := [_fold(fold) for fold in contents.stacks if fold.background]:
            yield "\n\n".join(["<details><summary>Threads in library code</summary>", *background, "</details>"])
        yield from _more(contents.more_stacks)


def _finding(finding: Account) -> Iterator[str]:
    yield f"{_prose(finding.summary)} {_prose(finding.ranks)}".strip()
    for place in finding.places:
        yield f"{place.title} {_code(place.where)}"
        if place.source:
            yield _fence(f"{'>' if line == place.line else ' '} {line:4} | {text}" for line, text in place.source)
    for title, items in (("Evidence", finding.evidence), ("Try", finding.next_steps)):
        if items:
            yield f"**{title}**\n\n{_list(items)}"


def _timeline(timeline: Timeline) -> Iterator[str]:
    def cell(cell: Cell) -> str:
        state = "" if cell.state == "finished" and cell.call else f"*{cell.state}*"
        return " ".join(filter(None, [cell.call and _code(cell.call), _prose(cell.place), state]))

    rows = []
    for row, seq in enumerate(timeline.seqs):
        if row and seq > timeline.seqs[row - 1] + 1:
            rows.append(["..."] * (1 + len(timeline.columns)))
        number = f"**{seq}, first difference**" if seq == timeline.diverges_at else str(seq)
        rows.append([number, *(cell(column.cells[row]) for column in timeline.columns)])
    yield f"### Last collectives of {_prose(timeline.group)}"
    yield _table(["Number", *(_prose(column.who) for column in timeline.columns)], rows)
    yield from map(_prose, timeline.remarks)


def _fold(fold: Fold) -> str:
    lines = []
    for line in fold.lines:
        lines.append(f"{line.place} in {line.function}" if line.function else line.place)
        lines += [f"    {line.source}"] if line.source else []
    return f"**{_prose(fold.who)}**: {_prose(fold.what)}" + (f"\n\n{_fence(lines)}" if lines else "")


def _more(count: int) -> list[str]:
    return [f"And {count:,} more."] if count else []


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_prose(item)}" for item in items)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in line) + " |" for line in lines)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall(r"`+", text))])


def _fence(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def _code(text: str) -> str:
    text = " ".join(text.split())
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}" if text else ""


def _prose(text: str) -> str:
    """One line in which nothing is markup, but for quoted code."""
    parts = _CODE.split(" ".join(text.split()))
    plain = [_MARKUP.sub(r"\\\g<0>", part) for part in parts[::3]]
    code = [_code(quoted or word) for quoted, word in zip(parts[1::3], parts[2::3], strict=True)]
    # Two spans that touched would be read as one, with different ends.
    line = "".join((before or " ") + span for before, span in zip(plain, code, strict=False)) + plain[-1]
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", line.lstrip())
