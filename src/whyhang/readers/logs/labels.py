"""The labels that launchers and loggers put in front of a line, and the other ways in which a line begins."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class LineOrigin(NamedTuple):
    """What the labels in front of a line say. Only `rank` is known to be a global rank."""

    file: str
    rank: int | None = None
    task: int | None = None
    """The number of srun's task: a rank with one task a GPU, otherwise a node."""
    local: int | None = None
    """The rank within its node."""
    host: str | None = None
    pid: int | None = None
    dump: int | None = None
    """Tells apart the stack dumps of processes that have no other label."""


_MAX_LABELS = 12
"""A bound on the work for one line."""

# A group is named for a field of `LineOrigin`. What follows an underscore only keeps the names of groups apart.
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d"
_MPI = r"\[(?:[\w.@-]{1,80},)?(?P<rank_mpi>\d{1,6})\] ?<std(?:out|err)>:"
# vLLM names a worker by its place in each kind of parallelism. Where any but the tensors' is past 0, that is no rank.
VLLM_WORKER = r"Worker(?:[\x20_](?:DP|PP|PCP)0){0,3}[\x20_](?:rank=|TP)(?P<rank_worker>\d{1,4})"
_RAY = (
    rf"\((?:(?:Vllm)?{VLLM_WORKER}\w{{0,20}} |(?:[\w.<>=-]{{1,80}} ){{1,3}}|(?<!\(\) \())"
    r"pid=(?P<pid_ray>\d{1,9})(?:, ip=(?P<host_ray>[\w.:]{1,64}))?\)"
)
_VLLM = r"(?:ERROR|WARNING|INFO|CRITICAL) \d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,6})? \[?[\w./]{1,100}\.py:\d{1,6}\]"
# SGLang's TP counts through a whole stage of the pipeline, whatever its DP.
SGLANG_SCHEDULER = r"(?:[\x20_](?:DP\d{1,4}|PP0)){0,2}[\x20_]TP(?P<rank_scheduler>\d{1,4})"
_SGLANG = rf"\[{_DATE}(?:\.\d{{1,6}})?(?:{SGLANG_SCHEDULER})?(?: [A-Z_]{{2,8}}\d{{1,4}}){{0,5}}\]"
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
    """Return a pattern without the names of its groups, so that it can be used twice in another."""
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


_GLOG = r"\[[EWIF](?:\d{3,4} [\d:.]{8,18})? \w{1,40}\.[ch]pp:"
_HEADS = r"Traceback \(most|(?:Current t|T)hread 0x|Process \d{1,9}: |Timeout \(\d|Fatal Python|srun: |slurmstepd"
# Where a line begins although no break stands before it: after a progress bar, another rank's line, or a lost break.
GLUED_START = re.compile(
    _unnamed(
        rf"\[(?:rank|default)[ =]?\d{{1,6}}\](?::| \|\|)|{_MPI}|{_RAY}|\[pod/|{_GLOG}|{_HEADS}|(?<![\w.:-]){_NCCL}"
        rf"|{_VLLM}|\[{_DATE} [DPT]P\d|(?<= )(?<!(?i: at) )(?<!(?i: to) )"
        rf"(?:\[?{_DATE}|{_SYSLOG}|[EWI]\d{{4}} \d\d:|(?:ERROR|WARNING|INFO):torch)"
        r"|(?<= )(?<!(?i:task|rank|step|iter) )(?<!(?i:epoch) )(?<![Pp]rocess )\d{1,6}: {1,8}"
        rf"""(?=\[rank|\[default|{_GLOG}|{_DATE}|File "|{_HEADS}|what\(|terminate |[\w.]{{1,80}}Error: |{_NCCL})"""
    ),
    re.ASCII,
)
# How a line surely begins.
SURE_START = re.compile(
    _unnamed(rf"\[(?:rank|default)\d{{1,6}}\]:|{_MPI}|{_RAY}|\[pod/|{_GLOG}|{_HEADS}|\[?{_DATE}|{_SYSLOG}"),
    re.ASCII,
)
# How a line begins that srun has labelled.
TASK_START = re.compile(_unnamed(rf" {{0,5}}{_TASK}"), re.ASCII)
# How a line probably begins, as against the rest of one that was wrapped.
LIKELY_START = re.compile(
    _unnamed(
        rf"{SURE_START.pattern}|{TASK_START.pattern}|{_NCCL}|\s\s|\s?$|\[ *[\d+]|[EWI]\d{{4}} "
        r"|(?:ERROR|WARNING|INFO)\b|={4}|Thread |pdsh@|[\w.]{0,80}(?:Error|Exception)\b|KeyboardInterrupt"
    ),
    re.ASCII,
)


def fields_of(groups: Mapping[str, str | None]) -> dict[str, str]:
    """Return the groups that matched, by the names of their fields: `rank_mpi` gives `rank`."""
    return {name.partition("_")[0]: value for name, value in groups.items() if value}


def read_labels(line: str, start: int, origin: LineOrigin) -> tuple[LineOrigin, int]:
    """Return the origin with what the labels at an offset add to it, and the offset after them."""
    for _ in range(_MAX_LABELS):
        label = _LABEL.match(line, start)
        if not label:
            break
        start = label.end()
        if label.lastgroup:
            fields = fields_of(label.groupdict())
            typed = {name: value if name == "host" else int(value) for name, value in fields.items()}
            origin = origin._replace(**typed)  # type: ignore[arg-type]
    return origin, start
