"""Reports of NCCL's RAS service (`ncclras`), as text or JSON.

Both are read as a run of tokens. That copes with pastes that are cut or rewrapped, and with NCCL 2.28.7 and 2.28.9,
whose JSON lacks a comma when a rank is missing.

Event kinds: `ras_ok`, `ras_missing`, `ras_behind`, `ras_ahead`, `ras_status` and `ras_error`. RAS numbers ranks within
a communicator (`values["comm_rank"]`), so `Event.rank` is set only for a communicator that spans the job.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.model import Event

_OPS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
_JSON_PAIR = re.compile(r'"(\w{1,40})"\s{0,9}:\s{0,9}"?([\w.:-]{0,64})')
_TEXT = re.compile(
    r"""\#(?P<group>\d{1,9})-\d{1,9}\ \((?P<comm>[0-9a-fx]{1,20})\)\ (?P<section>MISMATCH|INCOMPLETE|ERROR)
    |(?P<jobwide>DEAD(?=\ \d{1,9}\ job)|INCOMPLETE(?=\ Missing))
    |different\ (?P<op>\w{1,20})\ operation\ counts
    |\b(?P<count>\d{1,9})\ ranks?\ ha(?:ve|s)\ (?P<shared>STATE)
    |[Rr]ank\ (?P<rank>\d{1,6})\ (?:has\ (?P<own>STATE)\ )?--\ GPUs?\ (?P<gpu>\d{1,4})[^-]{0,40}?
        managed\ by\ process\ (?P<pid>\d{1,10})\ on\ node\ (?P<host>HOST)
    |Process\ (?P<lost_pid>\d{1,10})\ on\ node\ (?P<lost_host>HOST)\ managing\ GPUs?\ (?P<lost_gpu>\d{1,4})
    |The\ missing\ ranks?:\ (?P<missing>\d{1,6}(?:,\ \d{1,6}){0,99})
    |\b(?P<row>\d{1,9})(?:\s{1,12}\d{1,9}(?:-\d{1,9})?){3}\s{1,12}(?P<size>\d{1,6})\s{1,12}(?P<total>\d{1,9})
        \ (?:RUNNING|INIT|FINALIZE|ABORT|NOCOMM|UNKNOWN)\ (?P<errors>OK|MISMATCH|INCOMPLETE|ERROR)
    |\(total\)\ \(total\)(?:\s{1,16}[\d-]{1,20}){4}\s{1,16}(?P<gpus>\d{1,6})
    """.replace(
        "STATE",
        r"launched\ up\ to\ operation\ \d{1,18}|not\ launched\ any\ operations"
        r"|status\ (?:RUNNING|INIT|FINALIZE|ABORT|NOCOMM|UNKNOWN)",
    )
    .replace("HOST", r"\d{1,3}(?:\.\d{1,3}){3}|[\w.:-]{1,64}")
    .replace("\\ ", r"\s{0,16}"),
    re.VERBOSE | re.ASCII,
)


@dataclass
class _Member:
    at: int
    rank: int | None = None
    host: str | None = None
    pid: str | None = None
    gpu: str | None = None
    counts: dict[str, int] = field(default_factory=dict)
    status: str | None = None
    missing: bool = False
    dead: bool = False
    error: bool = False


@dataclass
class _Communicator:
    name: str
    at: int
    size: int | None = None
    members: dict[object, _Member] = field(default_factory=dict)
    tallies: dict[str, Counter[int]] = field(default_factory=dict)
    """How many ranks have launched how many operations, by type. Text lists only some of the ranks."""
    sound: bool = False


def read_report(text: str) -> tuple[Event, ...]:
    """What the report says. Empty if it is no RAS report."""
    return tuple(event for _, event in locate_events(text))


def locate_events(text: str) -> list[tuple[int, Event]]:
    """The events, each with the offset in `text` that it was read from."""
    communicators, world = _read_text(text)
    communicators += _read_json(text)
    processes = {(m.host, m.pid, m.gpu) for comm in communicators for m in comm.members.values() if m.pid}
    world = max(world, len(processes), *(comm.size or 0 for comm in communicators))
    found = [pair for comm in communicators for pair in _events(comm, comm.size in (world, None))]
    if not found and (sound := [comm for comm in communicators if comm.sound]):
        text = "NCCL RAS: every rank answers and has launched the same collectives. A hung job can read so too."
        return [(sound[0].at, Event("ras_ok", text))]
    return found


def _read_json(text: str) -> list[_Communicator]:
    communicators: dict[str, _Communicator] = {}
    comm, member = _Communicator("", 0), _Member(0)
    for match in _JSON_PAIR.finditer(text):
        key, value = match.groups()
        number = int(value) if value.isascii() and value.isdigit() else None
        if key == "hash":
            comm = _Communicator(value.removeprefix("0x"), match.start())
        elif key == "secondary_hash":
            communicators[comm.name + value] = comm
        elif key == "size":
            comm.size = number
        elif key == "rank" and number is not None:
            member = comm.members[number] = _Member(match.start(), number)
        elif key in ("host", "pid", "cuda_dev"):
            setattr(member, "gpu" if key == "cuda_dev" else key, value)
        elif key in _OPS and number is not None:
            member.counts[key], comm.sound = number, True
            comm.tallies.setdefault(key, Counter())[number] += 1
        elif key == "considered_dead":
            member.missing, member.dead = True, value == "true"
        elif key in ("init_state", "async_error") and number not in (0, 7, None):
            member.error = True
        elif key == "init_state" and number == 7:
            member.status = "INIT"
        elif key in ("finalize_called", "destroy_flag", "abort_flag") and value == "true":
            member.status = "ABORT" if key == "abort_flag" else "FINALIZE"
    return list(communicators.values())


def _read_text(text: str) -> tuple[list[_Communicator], int]:
    communicators: dict[str, _Communicator] = {}
    sizes: dict[str, int] = {}
    lost: dict[tuple[str, str], _Member] = {}
    comm, section, op, state, world = _Communicator("", 0), "", "collective", "", 0
    for match in _TEXT.finditer(text):
        at = match.start()
        if match["row"] or match["gpus"]:
            world = max(world, int(match["size"] or match["gpus"]), int(match["total"] or 0) * (len(sizes) == 0))
            if match["row"]:
                sizes[match["row"]] = int(match["size"])
                communicators[match["row"]] = _Communicator("", at, sound=match["errors"] == "OK")
        elif match["section"]:
            if comm.name != match["comm"]:
                comm = communicators[match["comm"]] = _Communicator(match["comm"], at, sizes.get(match["group"]))
            section, state = match["section"], ""
        elif match["jobwide"] or match["op"]:
            section, op = match["jobwide"] or section, match["op"] or op
        elif match["count"]:
            state = match["shared"]
            _tally(comm, op, state, int(match["count"]))
        elif match["lost_pid"]:
            host, pid = match["lost_host"], match["lost_pid"]
            lost[host, pid] = _Member(at, None, host, pid, match["lost_gpu"], missing=True, dead=section == "DEAD")
        elif match["missing"]:
            comm.members |= {int(r): _Member(at, int(r), missing=True) for r in re.findall(r"\d+", match["missing"])}
        else:
            rank = int(match["rank"])
            member = comm.members.setdefault(rank, _Member(at, rank, match["host"], match["pid"], match["gpu"]))
            member.missing |= section == "INCOMPLETE"
            member.error |= section == "ERROR"
            own = match["own"] or state
            _tally(comm, op, own, int(bool(match["own"])))
            if own.startswith("status"):
                member.status = own.removeprefix("status").strip()
            elif own:
                member.counts[op] = _launched(own)
    return [*communicators.values(), _name_the_lost(list(communicators.values()), lost)], world


def _name_the_lost(communicators: list[_Communicator], lost: dict[tuple[str, str], _Member]) -> _Communicator:
    """Join the job-wide list of lost processes to the missing ranks; return those that match none."""
    unmatched = dict(lost)
    for comm in communicators:
        missing = [member for member in comm.members.values() if member.missing]
        for member in missing:
            key = next(iter(lost)) if len(lost) == len(missing) == 1 else (member.host or "", member.pid or "")
            if process := lost.get(key):
                member.host, member.pid, member.gpu, member.dead = process.host, process.pid, process.gpu, process.dead
                unmatched.pop(key, None)
    return _Communicator("", 0, members=dict(enumerate(unmatched.values())))


def _launched(state: str) -> int:
    return int(re.sub(r"\D", "", state) or 0)


def _tally(comm: _Communicator, op: str, state: str, ranks: int) -> None:
    if ranks and "launched" in state:
        comm.tallies.setdefault(op, Counter())[_launched(state)] += ranks


def _events(comm: _Communicator, spans_job: bool) -> Iterator[tuple[int, Event]]:
    statuses = {member.status for member in comm.members.values()}
    most = {op: max(tally) for op, tally in comm.tallies.items()}
    usual = {op: max(tally, key=lambda count: (tally[count], count)) for op, tally in comm.tallies.items()}
    for member in comm.members.values():
        said: list[tuple[str, str, dict[str, str]]] = []
        if member.missing:
            words = "is considered dead" if member.dead else "does not answer"
            said.append(("ras_missing", words, {"dead": "yes"} if member.dead else {}))
        if member.error:
            said.append(("ras_error", "reports an NCCL error", {}))
        if member.status and (len(statuses) > 1 or not comm.sound):
            said.append(("ras_status", f"has status {member.status}, unlike others", {"status": member.status}))
        for op, count in member.counts.items():
            if op in most and (count < most[op] or count > usual[op]):
                kind, other = ("ras_behind", most[op]) if count < most[op] else ("ras_ahead", usual[op])
                words = f"has launched {count} {op} operations, where {comm.tallies[op][other]} other(s) have {other}"
                said.append((kind, words, {"op": op, "count": str(count), "others": str(other)}))
        for kind, words, values in said:
            yield member.at, _event(kind, words, values, comm, member, spans_job)


def _event(kind: str, words: str, values: dict[str, str], comm: _Communicator, who: _Member, spans_job: bool) -> Event:
    name = "a process" if who.rank is None else f"rank {who.rank}"
    if not spans_job:
        name += f" of communicator {comm.name}"
    if who.pid:
        name += f" (process {who.pid} on {who.host}, GPU {who.gpu})"
    known = {"comm": comm.name, "size": comm.size, "comm_rank": who.rank, "pid": who.pid, "gpu": who.gpu}
    values = values | {key: str(value) for key, value in known.items() if value not in (None, "")}
    return Event(kind, f"NCCL RAS: {name} {words}.", who.rank if spans_job else None, who.host, values)
