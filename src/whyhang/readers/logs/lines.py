"""Text as people paste it, back to the lines that the job wrote, each with who wrote it."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple


class LineOrigin(NamedTuple):
    """What the labels in front of a line say. Only `rank` is known to be a global rank."""

    file: str
    rank: int | None = None
    task: int | None = None
    """srun's: a rank with one task a GPU, otherwise a node."""
    local: int | None = None
    host: str | None = None
    pid: int | None = None
    dump: int | None = None
    """Tells apart the stack dumps of processes that have no other label."""


class Line(NamedTuple):
    number: int
    origin: LineOrigin
    labels: str
    text: str


_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d"
_MPI = r"\[(?:[\w.@-]{1,80},)?(?P<rank_mpi>\d{1,6})\] ?<std(?:out|err)>:"
# vLLM names a worker by its place in each kind of parallelism. Where any but the tensors' is past 0, that is no rank.
WORKER = r"Worker(?:[\x20_](?:DP|PP|PCP)0){0,3}[\x20_](?:rank=|TP)(?P<rank_worker>\d{1,4})"
_RAY = (
    rf"\((?:(?:Vllm)?{WORKER}\w{{0,20}} |(?:[\w.<>=-]{{1,80}} ){{1,3}}|(?<!\(\) \())pid=(?P<pid_ray>\d{{1,9}})"
    r"(?:, ip=(?P<host_ray>[\w.:]{1,64}))?\)"
)
_VLLM = r"(?:ERROR|WARNING|INFO|CRITICAL) \d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,6})? \[?[\w./]{1,100}\.py:\d{1,6}\]"
# SGLang's TP counts through a whole stage of the pipeline, whatever its DP.
SCHEDULER = r"(?:[\x20_](?:DP\d{1,4}|PP0)){0,2}[\x20_]TP(?P<rank_scheduler>\d{1,4})"
_SGLANG = rf"\[{_DATE}(?:\.\d{{1,6}})?(?:{SCHEDULER})?(?: [A-Z_]{{2,8}}\d{{1,4}}){{0,5}}\]"
_NCCL = r"(?:(?P<host_nccl>[\w.-]{0,64}):)?(?P<pid_nccl>\d{1,9}):\d{1,9} \[\d{1,3}\]"
_SYSLOG = r"[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d (?P<host_syslog>[\w.-]{1,64}) kernel:"
# Horovod lists missing ranks as `0: [allreduce.x]`.
_TASK = r"(?P<task>\d{1,6}):(?: |$)(?!\[\S{0,80}(?i:horovod|allreduce|allgather|broadcast))"
_LABELS = (
    r"\[(?:rank|RANK)[ =]?(?P<rank>\d{1,6})\](?::| \|\|)",
    _MPI,
    r"\[(?:default|trainer)?(?P<local>\d{1,3})\]:",
    _RAY,
    _VLLM,
    _SGLANG,
    r"\[pod/(?P<host_pod>[\w.-]{1,253})/[\w.-]{1,64}\]",
    rf"\[?{_DATE}(?:[.,]\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d)?\]?:?",
    _SYSLOG,
    _NCCL,
    _TASK,
    r"(?P<host_shell>[a-z][\w.-]{0,60}\d|\d{1,3}(?:\.\d{1,3}){3})(?:: | >> | +\| )",
    r"(?P<host_pdsh>[a-z]\w{0,30}(?:-\w{1,30}){1,6}):(?: (?!\d)|$)",
    r"\[\d{1,9}\] |[>│]",
)
_LABEL = re.compile(rf"[ \t]{{0,12}}(?:{'|'.join(_LABELS)})", re.ASCII)


def _unnamed(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


_GLOG = r"\[[EWIF](?:\d{3,4} [\d:.]{8,18})? \w{1,40}\.[ch]pp:"
_HEADS = r"Traceback \(most|(?:Current t|T)hread 0x|Process \d{1,9}: |Timeout \(\d|Fatal Python|srun: |slurmstepd"
# Where a line begins although no break stands before it: after a progress bar, another rank's line, or a lost break.
_GLUED = re.compile(
    _unnamed(
        rf"\[(?:rank|default)[ =]?\d{{1,6}}\](?::| \|\|)|{_MPI}|{_RAY}|\[pod/|{_GLOG}|{_HEADS}|(?<![\w.:-]){_NCCL}"
        rf"|{_VLLM}|\[{_DATE} [DPT]P\d|(?<= )(?<!(?i: at) )(?<!(?i: to) )"
        rf"(?:\[?{_DATE}|{_SYSLOG}|[EWI]\d{{4}} \d\d:|(?:ERROR|WARNING|INFO):torch)"
        r"|(?<= )(?<!(?i:task|rank|step|iter) )(?<!(?i:epoch) )(?<![Pp]rocess )\d{1,6}: {1,8}"
        rf"""(?=\[rank|\[default|{_GLOG}|{_DATE}|File "|{_HEADS}|what\(|terminate |[\w.]{{1,80}}Error: |{_NCCL})"""
    ),
    re.ASCII,
)
_SURE_START = re.compile(
    _unnamed(rf"\[(?:rank|default)\d{{1,6}}\]:|{_MPI}|{_RAY}|\[pod/|{_GLOG}|{_HEADS}|\[?{_DATE}|{_SYSLOG}"),
    re.ASCII,
)
_TASK_START = re.compile(_unnamed(rf" {{0,5}}{_TASK}"), re.ASCII)
LIKELY_START = re.compile(
    _unnamed(
        rf"{_SURE_START.pattern}|{_TASK_START.pattern}|{_NCCL}|\s\s|\s?$|\[ *[\d+]|[EWI]\d{{4}} "
        r"|(?:ERROR|WARNING|INFO)\b|={4}|Thread |pdsh@|[\w.]{0,80}(?:Error|Exception)\b|KeyboardInterrupt"
    ),
    re.ASCII,
)
_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|␛|\ufffd)\[[\d;?]{0,24}[A-Za-z]|\[[\d;]{1,12}m")
_STRAY = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff\ufffd]+")
_QUOTING = re.compile(r"(?:>(?: |$)){1,4}")
_RICH_COLUMN = re.compile(r"(?<=\s)api\.py:\d{1,6}(?=\s|$)")
"""Through rich, torchrun's lines have their source in a column, which may fall in the middle of a sentence."""
_JSON_STRING = re.compile(r'\s{0,20}(?:\{"log":)?"(.*\\n)"(?:,.{0,200})?$')
_ESCAPES = {"r": "\r", "n": "\r", '"': '"', "u003c": "<", "u003e": ">"}
_WIDTHS = range(40, 400)
_MAX_LABELS = 12
_MAX_END = 1 << 18
"""Of a message of megabytes, such as a printed batch, only this much of each end is read."""


def split_lines(text: str, first_number: int, unlabelled: LineOrigin) -> Iterator[Line]:
    text = _STRAY.sub("", _COLOUR.sub("", text)).replace("\r\n", "\n")
    for number, whole in _unwrapped(text.split("\n"), first_number):
        if not whole.isascii():
            whole = whole.replace("\xa0", " ").replace("“", '"').replace("”", '"').rstrip("│ ")
        if '\\n"' in whole and (string := _JSON_STRING.match(whole)):  # Notebooks, and Docker's own log files.
            whole = re.sub(r'\\(?:[rn"]|u003[ce])', lambda escape: _ESCAPES[escape[0][1:]], string[1])
        if " api.py:" in whole:
            whole = _RICH_COLUMN.sub("", whole)
        origin = unlabelled
        for drawn in whole.split("\r"):
            start = 0
            while start < len(drawn):
                origin, body = _read_labels(drawn, start, origin)
                glued = _GLUED.search(drawn, body + 1 + drawn.startswith(" ", body))
                end = glued.start() if glued else len(drawn)
                if said := drawn[body:end].strip():
                    yield Line(number, origin, drawn[start:body], _ends_of(said))
                # A launcher labels a whole line, so what is glued to it has the same writer. Torch labels a message.
                if not (said.endswith(":") and drawn.startswith("Traceback", end)):
                    origin = origin._replace(rank=unlabelled.rank, pid=None)
                start = end


def _ends_of(said: str) -> str:
    return said if len(said) <= 2 * _MAX_END else f"{said[:_MAX_END]} ... {said[-_MAX_END:]}"


def _read_labels(line: str, at: int, origin: LineOrigin) -> tuple[LineOrigin, int]:
    for _ in range(_MAX_LABELS):
        if not (label := _LABEL.match(line, at)):
            break
        at = label.end()
        if label.lastgroup:
            said = {name.partition("_")[0]: value for name, value in label.groupdict().items() if value}
            origin = origin._replace(**{k: v if k == "host" else int(v) for k, v in said.items()})  # type: ignore[arg-type]
    return origin, at


def _unwrapped(rows: list[str], first_number: int) -> Iterator[tuple[int, str]]:
    """Undo a terminal's hard wraps. A break between words needs no undoing: patterns take it for a space."""
    lengths = [len(row.rstrip() if row.endswith("  ") else row) for row in rows]  # tmux pads every row to its width.
    bare = [row[quoting.end() :] if (quoting := _QUOTING.match(row)) else row for row in rows]
    widths = _wrap_widths(lengths, bare)
    parts: list[str] = []
    for index, row in enumerate(bare):
        parts.append(row)
        if lengths[index] not in widths or index + 1 == len(bare) or _starts_anew(parts[0], bare[index + 1]):
            yield first_number + index + 1 - len(parts), "".join(parts)
            parts = []


def _starts_anew(line: str, row: str) -> bool:
    """A cut number can look like srun's label, but srun labels every line."""
    return bool(_SURE_START.match(row) or (_TASK_START.match(row) and _TASK_START.match(line)))


def _wrap_widths(lengths: list[int], rows: list[str]) -> set[int]:
    """The lengths after which the next row mostly starts as no line does."""
    votes: Counter[int] = Counter()
    after: dict[str, set[int]] = defaultdict(set)
    for length, row in zip([0, *lengths], rows, strict=False):
        after[row[:6]].add(length)
    for length, row, following in zip(lengths, rows, rows[1:], strict=False):
        if length in _WIDTHS and not following.startswith("  "):
            familiar = len(after[following[:6]]) > 1 or following[:4] == row[:4] != row[:1] * 4
            votes[length] += -1 if familiar or LIKELY_START.match(following) else 1
    ordered = sorted(lengths)
    longer = {length: len(ordered) - bisect.bisect_right(ordered, length) for length in votes}
    # A terminal leaves no longer row, though other text may have been pasted beside its own.
    return {length for length, count in votes.items() if count >= (max(3, longer[length]) if longer[length] else 1)}
