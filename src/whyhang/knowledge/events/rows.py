"""The types of the rows: a kind of event, a kind of failure signal, and an event that is itself such a signal."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from whyhang.knowledge.events.tiers import Tier
from whyhang.knowledge.words import Words
from whyhang.model import Cause, Event

_LAST_POSITION = 1000
"""The position of a signal that states none: after those of its tier that do."""
_FIELD_IN_A_PATTERN = re.compile(r"<([a-z_]+)>")
_FIELDS_OF_ANY_EVENT = ("pid", "task")
"""Fields that a reader takes from the labels in front of a line."""


class Source(Enum):
    """What prints a line of a log. The patterns of one source are tried together, and sources in this order."""

    WATCHDOG = auto()
    """ProcessGroupNCCL's watchdog, from torch 1.9 on."""
    NCCL2_WATCHDOG = auto()
    """The watchdog of `nccl2`, the backend behind "nccl" from torch 2.15 on."""
    GLOO = auto()
    STORE = auto()
    """Torch's store, and whatever else takes part in a rendezvous."""
    RANK_COMPARISON = auto()
    """Torch's debug modes, DDP's check of the model, and Horovod's stall check."""
    NCCL = auto()
    """NCCL itself, under NCCL_DEBUG."""
    RAS = auto()
    """NCCL's RAS service."""
    LAUNCHER = auto()
    """A launcher, a scheduler or the shell."""
    ENGINE = auto()
    """Ray, vLLM or SGLang."""
    TRACEBACK = auto()
    DYING_PROCESS = auto()
    """A process that prints why it dies, in place of a traceback or before one."""
    STACK_DUMP = auto()
    """py-spy, faulthandler, or a library's handler for crashes."""
    PROGRESS = auto()
    """The job's own lines of progress. They are too common to have cues."""
    JOB = auto()
    """The job's other lines, such as errors that it caught."""
    KERNEL = auto()
    """dmesg and ps."""
    INVENTORY = auto()
    """nvidia-smi and collect_env."""


@dataclass(frozen=True)
class LinePattern:
    """One form in which a log says something."""

    source: Source
    regex: str
    """Matches the line without its labels. Each named group becomes a field of the event.

    A space stands for any white space or none, so that wraps do not matter, and `<name>` for a named whole number.
    Start with a literal, which is searched fastest, and bound every repeat, so that no line takes long.
    """
    cues: tuple[str, ...]
    """Phrases of which the line, or the message around it, has at least one. Only their letters count.

    Text that has no cue is passed over unread, so a cue must not occur in a healthy job's routine lines.
    """

    def __post_init__(self) -> None:
        if self.source is Source.PROGRESS:
            return
        has_letters = all(any(map(str.isalpha, cue)) for cue in self.cues)
        if isinstance(self.cues, str) or not self.cues or not has_letters:
            raise ValueError(f"The pattern {self.regex!r} needs a tuple of cues, or its line would never be read.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Row:
    """What every row has. Rows are compared by identity."""

    name: str
    """A name that no other row has. An event's is saved as `Event.kind`, and so can never change."""
    words: Words | None = None
    """The sentences for a `Fact` whose kind is this name. None where the analysis states other facts in its place."""

    def __repr__(self) -> str:
        return self.name.upper()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EventType(Row):
    """A kind of event: how a log says it, and what follows from it."""

    patterns: tuple[LinePattern, ...] = ()
    """The forms of the line in a log. Empty where only code makes the event."""
    added_fields: tuple[str, ...] = ()
    """The fields that code gives the event, beside the named groups of its patterns."""

    # What it shows.
    shows_time_out: bool = False
    """The job has waited for long."""
    shows_rank_waiting: bool = False
    """The writer waited for its peers, or lost one, and so is a victim."""
    shows_gpu_use: bool = False
    """The job runs on GPUs."""
    shows_start_up_is_over: bool = False
    """The ranks have met, which cancels the earlier lines that are `of_start_up`."""
    shows_worker_ended: bool = False
    """One of a launcher's workers has ended, or was told to."""

    # Whom it is about.
    of_a_process: bool = False
    """The line belongs to the state of one process, which is built from such lines."""
    about_others: bool = False
    """The labels in front of the line are not those of the process that it is about."""
    member_is_writer: bool = False
    """The field `member` is the writer's own rank within some group."""
    names_group: bool = False
    """The line names the process group of the time-out before it."""
    names_gpu: bool = False
    """The field `bus_id` is known to be a GPU's."""
    size_is_of_a_communicator: bool = False
    """The field `size` counts ranks, so the job has at least as many."""

    # What later lines do to it. With none of these flags, only a restart cancels it.
    fatal: bool = False
    """The job does not get past this line. Progress after it is only a buffer that was flushed late."""
    survivable: bool = False
    """Some steps of progress after the line, or a good end, cancel it."""
    warns_in_passing: bool = False
    """Some steps of progress cancel the line, but a good end does not, and no report says that the job went on."""
    of_start_up: bool = False
    """Any later proof that the job has started cancels the line."""
    only_at_the_end: bool = False
    """A line of start-up that counts only if the log ends with it."""
    outlived_by_any_bar: bool = False
    """A progress bar with no name cancels the line too. No wait has this flag: the bar may be the awaited work."""
    noise_at_exit: bool = False
    """Jobs print the line while they shut down, so it means nothing after a good end."""
    outlasts_restart: bool = False
    """The line is about the machine or the job as a whole, so a restart does not cancel it."""
    noted_if_cancelled: bool = False
    """A report says that the job went on after the line, as it does for any that is fatal or survivable."""

    # How it is read and kept.
    routine: bool = False
    """A healthy job prints the line without end, so only the latest few of each file are kept."""
    ends_a_rank: bool = False
    """Each rank may print the line as it ends. More are kept, since a rank whose line was dropped seems silent."""
    count_repeats: bool = False
    """Identical lines are counted in the field `times`. Unlabelled ranks write them, or one rank that tries again."""
    same_on_every_rank: bool = False
    """The labels of NCCL's line are dropped, so that one event stands for all the ranks."""
    also_at_info: bool = False
    """NCCL prints the line at INFO where it goes on, and at WARN where it gives up. Only the latter counts."""
    in_any_text: bool = False
    """Text that is no job's log has such a line too."""

    @property
    def fields(self) -> frozenset[str]:
        """The names that `Event.values` can have."""
        names = {*_FIELDS_OF_ANY_EVENT, *self.added_fields}
        for pattern in self.patterns:
            names.update(_FIELD_IN_A_PATTERN.findall(pattern.regex))
        if self.count_repeats:
            names.add("times")
        return frozenset(names)

    def matches(self, event: Event) -> bool:
        """Whether the event is of this kind."""
        return event.kind == self.name


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SignalType(Row):
    """A kind of failure signal. Unless it is a `FailureEventType`, code in `analysis` derives it."""

    cause: Cause
    shows: Literal["wait", "end", "nothing"]
    """Whether the signal shows that the job waited in vain, that the job ended, or neither."""
    tier: Tier
    position: int = _LAST_POSITION
    """The signal's place within its tier, the lowest first."""
    firm: bool = True
    """Whether no other reading is open. If one is, a finding from this signal counts as inferred."""
    of_the_machine: bool = False
    """The signal holds beside any other finding, and never says that a job failed which is seen to have ended well."""
    quotes: tuple[EventType, ...] = ()
    """The other kinds of event whose fields its words use."""

    @property
    def precedence(self) -> tuple[Tier, int, str]:
        """A sort key that puts a signal before all that can follow from it."""
        return self.tier, self.position, self.name

    @property
    def is_symptom(self) -> bool:
        """Whether it is reported only where nothing explains it."""
        return self.tier.is_symptom


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FailureEventType(EventType, SignalType):
    """A kind of event that is itself a failure signal."""

    counts: Literal["always", "before_time_outs", "if_derived"]
    """When its events give a finding: always, only if no time-out precedes them, or when code in `analysis` says so."""

    def __post_init__(self) -> None:
        if self.counts != "if_derived" and self.words is None:
            raise ValueError(f"The row {self.name!r} gives a finding, and so needs words.")
