"""The variables that a template may use: each is a property of `FactContext`."""

from whyhang.knowledge.packages import library_place
from whyhang.model import Conclusion, Fact, Process
from whyhang.model.quantities import some
from whyhang.wording import nouns, waits
from whyhang.wording.catalogue import WORDS
from whyhang.wording.gpus import describe_gpus
from whyhang.wording.templates import render
from whyhang.wording.values import (
    AdviceValue,
    BranchValue,
    CallValue,
    ErrorValue,
    EventValues,
    FrameValue,
    LineValue,
    NamesValue,
    StateValue,
)

# Bounds that keep a sentence about a large job readable.
_MAX_PIDS = 8
_MAX_HOSTS = 4


class FactContext:
    """One fact, as its templates see it. What the fact lacks is false and prints as nothing."""

    def __init__(self, fact: Fact, conclusion: Conclusion) -> None:
        self._fact = fact
        self._conclusion = conclusion
        self._job = conclusion.job

    # Whom the fact is about.

    @property
    def ranks(self) -> nouns.Counted:
        """The ranks that the fact is about: "rank 1", "ranks 1-3"."""
        return nouns.count_ranks(self._fact.ranks)

    @property
    def others(self) -> nouns.Counted:
        """The ranks that `ranks` are compared with, or wait for."""
        return nouns.count_ranks(self._fact.others)

    @property
    def everyone(self) -> nouns.Counted:
        """All the fact's threads and processes, by their ranks if they have any."""
        return nouns.count_states(self._fact.states)

    @property
    def who(self) -> StateValue:
        """The fact's first thread or process."""
        states = self._fact.states
        return StateValue(states[0] if states else None)

    @property
    def whom(self) -> StateValue:
        """The fact's second thread or process, which the first may wait for."""
        states = self._fact.states
        return StateValue(states[1] if len(states) > 1 else None)

    @property
    def pids(self) -> str:
        """The ids of the fact's processes, as `kill` takes them."""
        return " ".join(str(process.pid) for process in self._processes()[:_MAX_PIDS] if process.pid)

    @property
    def first_pid(self) -> int | None:
        processes = self._processes()
        return processes[0].pid if processes and processes[0].pid else None

    @property
    def hosts(self) -> str:
        """The hosts of the fact's processes and of its first event."""
        hosts = {process.host for process in self._processes()}
        if self._fact.events:
            hosts.add(self._fact.events[0].host)
        known = sorted(host for host in hosts if host)
        return some(known, _MAX_HOSTS)

    # What they did, and where.

    @property
    def call(self) -> CallValue:
        fact = self._fact
        return CallValue(fact.call, fact.other_call, fact.others[0] if fact.others else None)

    @property
    def other_call(self) -> CallValue:
        return CallValue(self._fact.other_call, self._fact.call, None)

    @property
    def group(self) -> str | None:
        """The process group: "the default group", "group tp (ranks 0-1)"."""
        if self._fact.group is None:
            return None
        return nouns.name_group(self._job, self._fact.group)

    @property
    def stack(self) -> str | None:
        """The user's calls from the innermost outwards."""
        return self.stack_or_unseen if self._fact.stack else None

    @property
    def stack_or_unseen(self) -> str:
        """The same as `stack`, or a phrase that says that none is seen."""
        return nouns.describe_stack(self._job, self._fact.stack)

    @property
    def at(self) -> FrameValue:
        return FrameValue(self._fact.at)

    @property
    def library(self) -> str | None:
        """The third-party package that `at` is in, with its version: "trl 1.12.0"."""
        place = library_place(self._job, self._fact.at)
        return place.release if place else None

    @property
    def onward(self) -> str:
        """The line `at` with its text, and the calls by which the fact's stack goes on from there."""
        return nouns.describe_way(self._job, self._fact.at, self._fact.stack) if self._fact.at else ""

    @property
    def branch(self) -> BranchValue:
        return BranchValue(self._fact.block)

    @property
    def error(self) -> ErrorValue:
        return ErrorValue(self._fact.error)

    @property
    def number(self) -> float | None:
        """The fact's number. It may be 0, so test it with `is not none`."""
        return self._fact.number

    @property
    def total(self) -> float | None:
        """The fact's second number. It may be 0 too."""
        return self._fact.total

    @property
    def status(self) -> str:
        """The fact's number as an exit status: "exited with status 1", "was killed by SIGKILL"."""
        return nouns.describe_status(self._fact.number)

    @property
    def names(self) -> NamesValue:
        return NamesValue(self._fact.names)

    @property
    def sleep(self) -> str:
        """The first of `names` as a state that procfs shows: "asleep in a read"."""
        return waits.describe_sleep(self.names[0])

    @property
    def parts(self) -> list[str]:
        """The summaries of the facts that are listed within this one."""
        return [render(WORDS[part.kind].summary, FactContext(part, self._conclusion)) for part in self._fact.parts]

    @property
    def gpus(self) -> str:
        """The readings of the processes' GPUs, a line for each state that they are in."""
        return "\n".join(describe_gpus(self._job, self._processes()))

    # What a log said.

    @property
    def event(self) -> EventValues:
        """The named values of the fact's first event: `event.seq`."""
        return EventValues(self._fact.events[:1])

    @property
    def any_event(self) -> EventValues:
        """The named values of all the fact's events, for one that the first may lack."""
        return EventValues(self._fact.events)

    @property
    def line(self) -> LineValue:
        """The line of the fact's first event."""
        events = self._fact.events
        return LineValue(events[0] if events else None)

    # Advice that is written elsewhere.

    @property
    def remedy(self) -> str:
        """What to try for the waits of the fact's threads."""
        return render(waits.remedy(self._fact.states), self)

    @property
    def specific_remedy(self) -> str | None:
        """What to try for the first thread's variety of wait, if that has a remedy of its own."""
        if not self._fact.states:
            return None
        return render(waits.specific_remedy(self._fact.states[0]), self)

    @property
    def stacks_remedy(self) -> str | None:
        """What would let whyhang read the stacks that it could not."""
        for gap in self._job.evidence.gaps:
            if gap.kind == "stacks":
                return gap.remedy
        return None

    @property
    def check(self) -> AdviceValue:
        """The result of one of `doctor`'s checks."""
        check = self._fact.check
        return AdviceValue(check.finding, check.remedy) if check else AdviceValue()

    @property
    def framework(self) -> AdviceValue:
        """What a framework does in a call, and its advice: the two `names` of the fact."""
        return AdviceValue(*self._fact.names)

    # How the job was seen. These choose between sentences, so that no step sends a user to what they have just done.

    @property
    def is_live(self) -> bool:
        """Whether whyhang saw the job's processes."""
        return self._conclusion.evidence_source.live

    @property
    def is_launched(self) -> bool:
        """Whether the job was started under `whyhang run`."""
        source = self._conclusion.evidence_source
        return source.launched or source.has_a_report

    @property
    def from_logs(self) -> bool:
        """Whether logs are all the evidence."""
        return self._conclusion.evidence_source.reported

    @property
    def all_probed(self) -> bool:
        """Whether the job was started under `whyhang run`, and every rank has the probe."""
        if not self._conclusion.evidence_source.launched:
            return False
        return all(process.probed for process in self._job.ranks.values())

    @property
    def has_ranks(self) -> bool:
        """Whether anything shows that the job has ranks at all."""
        return nouns.has_ranks(self._job.evidence)

    @property
    def several_nodes(self) -> bool:
        return len(self._job.evidence.machines) > 1

    def _processes(self) -> list[Process]:
        return [state.process for state in self._fact.states if state.process]
