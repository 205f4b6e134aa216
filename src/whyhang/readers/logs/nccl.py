"""NCCL's own lines (NCCL_DEBUG), and reports of its RAS service."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.readers import ras
from whyhang.readers.logs.family import Family, Passage, Sighting, rule
from whyhang.readers.logs.lines import Speaker

RECENT_CALLS = 64
_MAX_COMMUNICATORS = 20_000
_REASON = r"(?P<reason>[A-Z][a-z]{1,20}(?:\x20[a-z]{1,20}\b){0,4})"
_PEER = r"(?P<peer>[\w.:%-]{1,80})"
_HARMLESS = r"libibverbs|[Pp]lugin|libnccl-|No device found|dlvsym|closed by localRank|NET/OFI"


@dataclass
class _Communicator:
    last: Sighting
    values: dict[str, str] = field(default_factory=dict)
    issued: int = 0
    counted: bool = True
    """Its opCount has risen by one each time. In some releases it stays 0, or counts launches."""
    recent: deque[str] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))


class Nccl(Family):
    cues = ("NCCL INFO", "NCCL WARN", "NCCL version", "NCCL error", "Last error", "ncclSystemError", "Got completion")
    rules = (
        rule(
            "comm",
            r"comm (?P<comm>0x[0-9a-f]{1,16}) rank <member> nr[a-z]{3,5} <size>(?: cudaDev \d{1,3}"
            r"(?: nvmlDev \d{1,3})?(?: busId (?P<bus>[0-9a-f]{1,12}))?"
            r"(?:(?:[^-]|-\d){0,120}?commId (?P<id>0x[0-9a-f]{1,16}))?(?:[^-]|-\d){0,160}"
            r"- (?P<state>Init START|Init COMPLETE|Destroy COMPLETE|Abort COMPLETE))?",
        ),
        rule(
            "call",
            r"INFO (?P<op>AllReduce|AllGather|ReduceScatter|Broadcast|Reduce|AlltoAll|Gather|Scatter): "
            r"opCount (?P<number>[0-9a-f]{1,16}) "
            r"sendbuff[^:]{1,100}?count <count> datatype <datatype> op \d{1,10} root \d{1,6} "
            r"comm (?P<comm>0x[0-9a-f]{1,16})(?: \[nranks=<size>)?",
        ),
        rule("link", r"via (?P<via>P2P|SHM|direct shared memory|NET/IB|NET/Socket)"),
        rule("link", r"INFO (?:Bootstrap|NET/Socket|NET) : Using"),
        rule("version", r"NCCL version (?P<nccl>\d{1,2}\.\d{1,3}\.\d{1,3})"),
        rule(
            "ib_completion",
            rf"Got completion (?:from peer {_PEER}(?:<\d{{1,5}}>)? )?with (?:error |status=\D{{0,30}})<code>",
        ),
        rule(
            "ib_event",
            r"Got (?:non-fatal )?async (?:error )?event[^:]{0,40}: (?P<what>port error|[\w\s]{0,20}catastrophic error"
            r"|[\w\s]{0,20}fatal)",
        ),
        # NCCL 2.23 on. An error of a queue can follow a peer's, so only the device's own points at this host.
        rule("ib_event", r"async (?P<what>fatal event): "),
        rule("ib_queue", r"async fatal event on (?:CQ|QP)"),
        rule("nccl_connect", rf"[Cc]onnect to {_PEER}<\d{{1,5}}> failed : {_REASON}"),
        rule("nccl_connect", rf"[Cc]onnect (?:to {_PEER}<\d{{1,5}}> )?returned {_REASON}, exceeded"),
        rule("nccl_connect", rf"Connect to {_PEER}<\d{{1,5}}> returned \d{{1,3}}\({_REASON}"),
        rule("nccl_connect", rf"Call to connect (?:timeout|failed) : {_REASON}"),
        rule("nccl_retry", rf"connect (?:to {_PEER}<\d{{1,5}}> )?returned {_REASON}, retrying"),
        rule("nccl_rank_twice", r"ranks has already checked in"),
        rule("nccl_warning", rf"NCCL WARN(?![^\n]{{0,80}}(?:{_HARMLESS}))"),
        rule("nccl_interface", r"no socket interface found"),
        rule(
            "nccl_shm", r"posix_fallocate failed|Error while creating shared memory segment|failed to extend /dev/shm"
        ),
        rule("nccl_memlock", r"Call to ibv_(?:reg_mr|create_qp|create_cq)\w{0,8} failed"),
        rule("nccl_verbs", r"Call to ibv_modify_qp failed"),
        rule("nccl_duplicate", r"Duplicate GPU detected|Multiple [Rr]anks (?:detected|are) using the same GPU"),
        rule("nccl_shm_missing", r"Error while attaching to shared memory segment"),
        rule("nccl_nvls", r"Failed to bind NVLink SHARP"),
        rule("nccl_mismatch", r"Mismatched collective detected|collective mismatch error|[Mm]essage truncated : rec"),
        rule("nccl_cuda", r"Cuda failure (?:\d{1,4} )?'(?P<reason>[^']{1,80})'"),
        rule("peer_gone", rf"Connection closed by remote peer {_PEER}"),
        rule("peer_gone", r"remote process exited or there was a network error|Call to recv[^\n]{0,80}reset by peer"),
        rule("peer_gone", rf"Call to (?:recv from|send to) {_PEER}<\d{{1,5}}> failed"),
    )

    def __init__(self) -> None:
        self._communicators: dict[tuple[Speaker, str], _Communicator] = {}

    def read(self, passage: Passage) -> Iterator[Sighting]:
        for seen in passage.find(self.rules):
            if seen.kind in ("comm", "call"):
                self._note(seen)
                continue
            if seen.kind in ("link", "version"):
                seen.speaker = Speaker(seen.speaker.file)
            yield seen

    def _note(self, seen: Sighting) -> None:
        key = (seen.speaker, seen.values["comm"])
        if key not in self._communicators and len(self._communicators) >= _MAX_COMMUNICATORS:
            return
        comm = self._communicators.setdefault(key, _Communicator(seen))
        values = seen.values
        if seen.kind == "call":
            number = int(values["number"].replace(" ", ""), 16)
            if not comm.issued and "from_start" not in comm.values:
                comm.issued = number
                comm.values |= {"size": values["size"]} if "size" in values else {}
            comm.last, comm.counted, comm.issued = seen, comm.counted and number == comm.issued, comm.issued + 1
            comm.recent.append(f"{values['op']}:{values['count']}:{values['datatype']}:{seen.quote.line}")
            return
        if state := values.pop("state", "").replace(" ", "").lower():
            comm.values["state"] = state
        if state.startswith("init"):
            comm.issued, comm.values["from_start"] = 0, "yes"
            comm.recent.clear()
        if state and not comm.recent:
            comm.last = seen
        comm.values |= values

    def finish(self) -> Iterator[Sighting]:
        for comm in self._communicators.values():
            if comm.recent:
                comm.values |= {"issued": str(comm.issued), "recent": " ".join(comm.recent)}
                comm.values |= {"counted": "yes"} if comm.counted and comm.issued > 1 else {}
            yield Sighting("comm", comm.values, comm.last.speaker, comm.last.quote, comm.last.order)


class Ras(Family):
    cues = ("Ranks Status Errors", "managed by process", "managing GPU", "collective_counts", "Missing communicator")
    _MAX_CHARACTERS = 16 << 20

    def __init__(self) -> None:
        self._passages: list[Passage] = []

    def read(self, passage: Passage) -> Iterator[Sighting]:
        """A report of thousands of ranks spans passages, and must be compared as one."""
        held = self._passages
        same_file = held and held[0].lines[0].speaker.file == passage.lines[0].speaker.file
        follows = held and held[-1].first_order + held[-1].end == passage.first_order
        if not (same_file and follows) or sum(part.end for part in held) > self._MAX_CHARACTERS:
            yield from self.finish()
        self._passages.append(passage)

    def finish(self) -> Iterator[Sighting]:
        parts, self._passages = self._passages, []
        if not parts:
            return
        lines = [line for part in parts for line, at in zip(part.lines, part.starts, strict=False) if at < part.end]
        whole = Passage(lines, len(lines), parts[0].first_order)
        # Only the last of several reports holds.
        start = max(0, whole.text.rfind("Job summary"), whole.text.rfind('"nccl_version"'))
        for at, event in ras.locate_events(whole.text[start:].replace("\n", " ")):
            seen = whole.sighting(event.kind, event.values | {"text": event.text}, start + at, start + at)
            seen.speaker = Speaker(seen.speaker.file, event.rank, host=event.host)
            yield seen
