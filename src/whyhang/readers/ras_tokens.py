"""The communicators in a report of NCCL's RAS service (`ncclras`), from its text or its JSON.

Both are read as a run of tokens. That copes with pastes that are cut or rewrapped, and with NCCL 2.28.7 and 2.28.9,
whose JSON lacks a comma when a rank is missing. Every repetition in the patterns is bounded, since a log is untrusted.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

_COUNTED_OPS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
"""The keys under which the JSON gives a rank's counts of operations."""
# The values of `ncclResult_t` that are no error.
_NCCL_SUCCESS = 0
_NCCL_IN_PROGRESS = 7

_JSON_PAIR = re.compile(r'"(\w{1,40})"\s{0,9}:\s{0,9}"?([\w.:-]{0,64})')

_STATUS = r"(?:RUNNING|INIT|FINALIZE|ABORT|NOCOMM|UNKNOWN)"
_STATE = r"launched\ up\ to\ operation\ \d{1,18}|not\ launched\ any\ operations|status\ STATUS"
_HOST = r"\d{1,3}(?:\.\d{1,3}){3}|[\w.:-]{1,64}"
_TEXT_TOKENS = r"""
    # The heading of a communicator's section, and of the job's list of lost processes.
    \#(?P<group>\d{1,9})-\d{1,9}\ \((?P<comm>[0-9a-fx]{1,20})\)\ (?P<section>MISMATCH|INCOMPLETE|ERROR)
    |(?P<job_section>DEAD(?=\ \d{1,9}\ job)|INCOMPLETE(?=\ Missing))
    # The operation that the next counts are of.
    |different\ (?P<op>\w{1,20})\ operation\ counts
    # Several ranks in one state, and then one rank.
    |\b(?P<count>\d{1,9})\ ranks?\ ha(?:ve|s)\ (?P<shared_state>STATE)
    |[Rr]ank\ (?P<rank>\d{1,6})\ (?:has\ (?P<own_state>STATE)\ )?--\ GPUs?\ (?P<gpu>\d{1,4})[^-]{0,40}?
        managed\ by\ process\ (?P<pid>\d{1,10})\ on\ node\ (?P<host>ADDRESS)
    # A lost process, and a communicator's missing ranks.
    |Process\ (?P<lost_pid>\d{1,10})\ on\ node\ (?P<lost_host>ADDRESS)\ managing\ GPUs?\ (?P<lost_gpu>\d{1,4})
    |The\ missing\ ranks?:\ (?P<missing>\d{1,6}(?:,\ \d{1,6}){0,99})
    # A row of the table of communicators, and the summary of the job.
    |\b(?P<row>\d{1,9})(?:\s{1,12}\d{1,9}(?:-\d{1,9})?){3}\s{1,12}(?P<size>\d{1,6})\s{1,12}(?P<total>\d{1,9})
        \ STATUS\ (?P<errors>OK|MISMATCH|INCOMPLETE|ERROR)
    |\(total\)\ \(total\)(?:\s{1,16}[\d-]{1,20}){4}\s{1,16}(?P<gpus>\d{1,6})
"""


def _compile_text_tokens() -> re.Pattern[str]:
    pattern = _TEXT_TOKENS.replace("STATE", _STATE).replace("STATUS", _STATUS).replace("ADDRESS", _HOST)
    # A paste may have been wrapped anew, so a space stands for any white space, or none.
    return re.compile(pattern.replace("\\ ", r"\s{0,16}"), re.VERBOSE | re.ASCII)


_TEXT_TOKEN = _compile_text_tokens()


@dataclass(kw_only=True)
class Member:
    """One rank of a communicator, or a lost process that belongs to none that is listed."""

    offset: int = 0
    """Where the report names it."""
    rank: int | None = None
    """Its rank within the communicator."""
    host: str | None = None
    pid: str | None = None
    gpu: str | None = None
    launched: dict[str, int] = field(default_factory=dict)
    """How many operations it has launched, by type."""
    status: str | None = None
    is_missing: bool = False
    is_dead: bool = False
    has_error: bool = False


@dataclass(kw_only=True)
class Communicator:
    name: str = ""
    offset: int = 0
    """Where the report names it."""
    size: int | None = None
    members: dict[int, Member] = field(default_factory=dict)
    tallies: dict[str, Counter[int]] = field(default_factory=dict)
    """How many ranks have launched how many operations, by type. Text lists only some of the ranks."""
    is_answering: bool = False
    """Whether the text calls it OK, or the JSON has counts from it."""

    def tally(self, op: str, launched: int, ranks: int) -> None:
        self.tallies.setdefault(op, Counter())[launched] += ranks


def read_json(text: str) -> list[Communicator]:
    """Return the communicators of a report in JSON. A key is about the communicator or rank that was named last."""
    communicators: dict[str, Communicator] = {}
    communicator = Communicator()
    member = Member()
    for match in _JSON_PAIR.finditer(text):
        key, value = match.groups()
        number = int(value) if value.isascii() and value.isdigit() else None
        if key == "hash":
            communicator = Communicator(name=value.removeprefix("0x"), offset=match.start())
        elif key == "secondary_hash":
            communicators[communicator.name + value] = communicator
        elif key == "size":
            communicator.size = number
        elif key == "rank" and number is not None:
            member = Member(offset=match.start(), rank=number)
            communicator.members[number] = member
        elif key in _COUNTED_OPS and number is not None:
            member.launched[key] = number
            communicator.is_answering = True
            communicator.tally(key, number, ranks=1)
        elif key in ("init_state", "async_error") and number is not None:
            _read_result(member, key, number)
        else:
            _read_member_field(member, key, value)
    return list(communicators.values())


def _read_result(member: Member, key: str, result: int) -> None:
    if result not in (_NCCL_SUCCESS, _NCCL_IN_PROGRESS):
        member.has_error = True
    elif key == "init_state" and result == _NCCL_IN_PROGRESS:
        member.status = "INIT"


def _read_member_field(member: Member, key: str, value: str) -> None:
    if key == "host":
        member.host = value
    elif key == "pid":
        member.pid = value
    elif key == "cuda_dev":
        member.gpu = value
    elif key == "considered_dead":  # Only a missing rank has this key.
        member.is_missing = True
        member.is_dead = value == "true"
    elif key in ("finalize_called", "destroy_flag") and value == "true":
        member.status = "FINALIZE"
    elif key == "abort_flag" and value == "true":
        member.status = "ABORT"


class TextReport(NamedTuple):
    communicators: list[Communicator]
    least_world_size: int


def read_text(text: str) -> TextReport:
    reader = _TextReader()
    for match in _TEXT_TOKEN.finditer(text):
        reader.read(match)
    return reader.finish()


class _TextReader:
    """The state of reading a report in text, where a token is about the headings that came before it."""

    def __init__(self) -> None:
        self._communicators: dict[str, Communicator] = {}
        self._sizes_by_row: dict[str, int] = {}
        self._lost: dict[tuple[str, str], Member] = {}
        """The processes that do not answer, by host and process id."""
        self._least_world_size = 0

        self._communicator = Communicator()
        self._section = ""
        self._op = "collective"
        self._shared_state = ""

    def read(self, token: re.Match[str]) -> None:
        if token["row"]:
            self._read_row(token)
        elif token["gpus"]:
            self._least_world_size = max(self._least_world_size, int(token["gpus"]))
        elif token["section"]:
            self._begin_section(token)
        elif token["job_section"]:
            self._section = token["job_section"]
        elif token["op"]:
            self._op = token["op"]
        elif token["count"]:
            self._shared_state = token["shared_state"]
            self._tally(self._shared_state, int(token["count"]))
        elif token["lost_pid"]:
            self._read_lost_process(token)
        elif token["missing"]:
            for digits in re.findall(r"\d+", token["missing"]):
                rank = int(digits)
                self._communicator.members[rank] = Member(offset=token.start(), rank=rank, is_missing=True)
        else:
            self._read_rank(token)

    def finish(self) -> TextReport:
        """Return the communicators, and a last one without a name for the lost processes that match no rank."""
        communicators = list(self._communicators.values())
        unmatched = dict(self._lost)
        for communicator in communicators:
            for key in self._identify_missing_ranks(communicator):
                unmatched.pop(key, None)
        communicators.append(Communicator(members=dict(enumerate(unmatched.values()))))
        return TextReport(communicators, self._least_world_size)

    def _read_row(self, token: re.Match[str]) -> None:
        size = int(token["size"])
        self._least_world_size = max(self._least_world_size, size)
        if not self._sizes_by_row:
            self._least_world_size = max(self._least_world_size, int(token["total"]))
        self._sizes_by_row[token["row"]] = size
        self._communicators[token["row"]] = Communicator(offset=token.start(), is_answering=token["errors"] == "OK")

    def _begin_section(self, token: re.Match[str]) -> None:
        name = token["comm"]
        if name != self._communicator.name:
            size = self._sizes_by_row.get(token["group"])
            self._communicator = Communicator(name=name, offset=token.start(), size=size)
            self._communicators[name] = self._communicator
        self._section = token["section"]
        self._shared_state = ""

    def _read_lost_process(self, token: re.Match[str]) -> None:
        self._lost[token["lost_host"], token["lost_pid"]] = Member(
            offset=token.start(),
            host=token["lost_host"],
            pid=token["lost_pid"],
            gpu=token["lost_gpu"],
            is_missing=True,
            is_dead=self._section == "DEAD",
        )

    def _read_rank(self, token: re.Match[str]) -> None:
        rank = int(token["rank"])
        listed = Member(offset=token.start(), rank=rank, host=token["host"], pid=token["pid"], gpu=token["gpu"])
        member = self._communicator.members.setdefault(rank, listed)
        if self._section == "INCOMPLETE":
            member.is_missing = True
        elif self._section == "ERROR":
            member.has_error = True

        # A rank that is listed under a shared state has been tallied with it.
        state = self._shared_state
        if token["own_state"]:
            state = token["own_state"]
            self._tally(state, ranks=1)
        if state.startswith("status"):
            member.status = state.removeprefix("status").strip()
        elif state:
            member.launched[self._op] = _launched(state)

    def _tally(self, state: str, ranks: int) -> None:
        if ranks and "launched" in state:
            self._communicator.tally(self._op, _launched(state), ranks)

    def _identify_missing_ranks(self, communicator: Communicator) -> list[tuple[str, str]]:
        """Fill in a communicator's missing ranks from the lost processes, and return the keys of those used."""
        missing = [member for member in communicator.members.values() if member.is_missing]
        used = []
        for member in missing:
            if len(self._lost) == 1 and len(missing) == 1:
                key = next(iter(self._lost))
            else:
                key = (member.host or "", member.pid or "")
            if process := self._lost.get(key):
                member.host = process.host
                member.pid = process.pid
                member.gpu = process.gpu
                member.is_dead = process.is_dead
                used.append(key)
        return used


def _launched(state: str) -> int:
    """Return 12 for "launched up to operation 12", and 0 for "not launched any operations"."""
    return int(re.sub(r"\D", "", state) or 0)
