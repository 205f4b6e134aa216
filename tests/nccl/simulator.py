"""Hosts and streams of a job with tensor, expert, pipeline and data groups, run until nothing moves.

A host queues operations and blocks only where it reads a result. Its stream runs them in order, and one finishes
when it is at the head of every member's stream with the same operation and size. Call sites are never compared.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Literal

from nccl.recorder import Recorder

FILE = "/job/train.py"
SYNC_LINE = 30
STUCK_LINE = 40
LOOP_LINE = 50


@dataclass(frozen=True)
class Op:
    line: int
    group: str
    name: str
    size: int
    peer: int | None = None


@dataclass(frozen=True)
class Fault:
    """What happens to a rank at one operation of its last step.

    stuck: the host blocks in its own code. skip, resize: it leaves the operation out, or gives it another size.
    device: the operation runs, but the rank never learns of it. transport: it finishes nowhere.
    """

    kind: Literal["stuck", "skip", "resize", "device", "transport"]
    rank: int
    place: int


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    data: int = 2
    pipeline: int = 1
    experts: bool = False
    numbering: tuple[int, ...] | None = None
    """The global rank at each position, if it is not the position itself."""

    @property
    def size(self):
        return self.tensor * self.data * self.pipeline

    def rank_at(self, position):
        return self.numbering[position] if self.numbering else position

    def step_at(self, position):
        per_stage = self.tensor * self.data
        stage, column = divmod(position, per_stage)
        before = self.rank_at(position - per_stage) if stage else None
        after = self.rank_at(position + per_stage) if stage < self.pipeline - 1 else None
        tensor = f"tensor{position // self.tensor}"
        pipe = f"pipe{column}"
        ops = [
            (before is not None, Op(10, pipe, "recv", 64, before)),
            (self.tensor > 1, Op(12, tensor, "all_gather", 32)),
            (self.experts and per_stage > 1, Op(14, f"expert{stage}", "all_to_all", 100 + position % 8)),
            (self.tensor > 1, Op(16, tensor, "reduce_scatter", 32 * self.tensor)),
            (after is not None, Op(18, pipe, "send", 64, after)),
            (after is not None, Op(20, pipe, "recv", 64, after)),
            (self.tensor > 1, Op(22, tensor, "all_reduce", 48)),
            (before is not None, Op(24, pipe, "send", 64, before)),
            (self.data > 1, Op(26, f"data{stage}.{position % self.tensor}", "all_reduce", 1000 + stage)),
            (True, Op(28, "0", "all_reduce", 1)),
        ]
        return [op for present, op in ops if present]


@dataclass
class Rank:
    number: int
    step_ops: list[Op]
    recorder: Recorder = None
    stream: deque = field(default_factory=deque)
    step: int = 0
    line: int = SYNC_LINE
    """Where the host is."""
    blind: bool = False
    """Whether its device has failed, so that it no longer learns of operations that finish."""
    queued: list = field(default_factory=list)

    @property
    def unfinished(self):
        """The operations that have not finished as far as the rank knows, each with its recorder's entry."""
        return [(op, entry) for op, entry, _ in self.queued if not entry["retired"]]


class Job:
    def __init__(self, layout, faults, steps=4, ring=2000):
        """Run the job until it hangs. `steps` finish soundly, and the faults strike in the next."""
        self.layout = layout
        self.steps = steps
        self.faults = {fault.rank: fault for fault in faults}
        positions = sorted(range(layout.size), key=layout.rank_at)
        self.ranks = [Rank(layout.rank_at(position), layout.step_at(position)) for position in positions]
        self.members = defaultdict(list)
        for rank in self.ranks:
            for name in {op.group for op in rank.step_ops}:
                self.members[name].append(rank.number)
        self.names = {group: str(number) for number, group in enumerate(sorted(self.members))}
        for rank in self.ranks:
            own = sorted({op.group for op in rank.step_ops}, key=lambda group: int(self.names[group]))
            rank.recorder = Recorder({self.names[group]: self.members[group] for group in own}, ring)
        self._arrived = defaultdict(dict)
        self._ready = deque(self.ranks)
        while self._ready:
            self._advance(self._ready.popleft())

    def __repr__(self):
        return f"Job({self.layout}, {list(self.faults.values())}, {self.steps}, {self.ranks[0].recorder.size})"

    def op_of(self, fault):
        ops = self.ranks[fault.rank].step_ops
        return ops[fault.place % len(ops)]

    def _advance(self, rank):
        if not rank.stream and rank.line == SYNC_LINE and not rank.blind:
            self._queue_step(rank)
        if not rank.stream:
            return
        op, entry, fault = rank.stream[0]
        if fault == "transport":
            return
        if op.peer is None:
            key = (op.group, entry["collective_seq_id"])
            needed = len(self.members[op.group])
            # The ranks of an all_to_all may each give another size.
            signature = op.name if op.name == "all_to_all" else (op.name, op.size)
        else:
            sender_and_receiver = (rank.number, op.peer) if op.name == "send" else (op.peer, rank.number)
            key = (op.group, *sender_and_receiver)
            needed = 2
            signature = op.size
        arrived = self._arrived[key]
        arrived[rank.number] = signature
        if len(arrived) == needed and len(set(arrived.values())) == 1:
            for member in map(self.ranks.__getitem__, self._arrived.pop(key)):
                _, entry, fault = member.stream.popleft()
                member.blind |= fault == "device"
                if not member.blind:
                    member.recorder.finish(entry)
                self._ready.append(member)

    def _queue_step(self, rank):
        if rank.step > self.steps + 3:
            raise ValueError("the job does not hang")
        fault = self.faults.get(rank.number) if rank.step == self.steps else None
        rank.step += 1
        for op in rank.step_ops:
            kind = fault.kind if fault and op is self.op_of(fault) else None
            if kind == "stuck":
                rank.line = STUCK_LINE
                return
            if kind == "skip":
                continue
            if kind == "resize":
                op = replace(op, size=op.size + 8)
            rank.stream.append((op, self._record(rank, op), kind))
            rank.queued.append(rank.stream[-1])
        if not rank.stream:
            self._queue_step(rank)

    def _record(self, rank, op):
        title = op.name
        if op.peer is not None:
            index = self.members[op.group].index
            arrow = "->" if op.name == "send" else "<-"
            title += f" {index(rank.number)}{arrow}{index(op.peer)}"
        frames = [("/env/site-packages/torch/distributed/distributed_c10d.py", 2000, op.name), *frames_at(op.line)]
        return rank.recorder.record(self.names[op.group], title, (op.size,), frames=frames)


def frames_at(line):
    return [(FILE, line, "train_step"), (FILE, LOOP_LINE, "main")]
