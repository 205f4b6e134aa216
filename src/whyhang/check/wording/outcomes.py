"""The words for everything but a warning: what was survived, not tried, waived or not reached."""

import os
from collections.abc import Sequence

from whyhang.check.planting import Outcome
from whyhang.check.suspects import Collective, Suspect
from whyhang.check.wording.faults import frame_of, located, name_call
from whyhang.model import Gap
from whyhang.model.check_report import Remark
from whyhang.model.quantities import some
from whyhang.wording.nouns import capitalise_first

_IN_SHORT = {
    "hangs": "It hung",
    "aborts": "The ranks parted, and the job aborted",
    "pairs_wrongly": "Collectives paired wrongly",
    "survives": "It survived",
    "fails": "It failed loudly, and did not hang",
    "never_fired": "That could not be brought about",
    "out_of_time": "It took too long to tell",
    "unclear": "Cannot tell",
    "hangs_anyway": "Cannot tell",
    "ending_hangs_anyway": "Cannot tell",
    "ended_by_the_guard": "It was ended before it could change one of your files",
}
_WHY_NOT_TRIED = {
    "never_fired": "the trial never came to plant it",
    "out_of_time": "the trial took too long to tell",
    "unclear": "the job stood still, but might have gone on",
    "hangs_anyway": "the job goes wrong as early with no fault",
    "ending_hangs_anyway": "with its loops cut short, the job hangs at its end even with no fault",
    "ended_by_the_guard": "the trial was ended before it could change one of your files",
}


def count_suspects(count: int) -> str:
    if not count:
        return "No line to try"
    return f"{count:,} suspect{'' if count == 1 else 's'} to try"


def in_short(outcome: Outcome) -> str:
    return _IN_SHORT[outcome.kind]


def remark_on(suspect: Suspect, outcome: Outcome, secrets: Sequence[str]) -> Remark:
    """Describe a trial that gave no warning, with the analysis's own words for whatever went wrong in it."""
    text = capitalise_first(located(suspect, secrets))
    if why := _WHY_NOT_TRIED.get(outcome.kind):
        text += f": {why}"
    diagnosis = outcome.assessment.diagnosis
    has_more_to_say = outcome.kind not in ("survives", "hangs_anyway", "ended_by_the_guard")
    summaries = [finding.summary for finding in diagnosis.findings[:1] if has_more_to_say]
    if outcome.kind == "survives":
        summaries += diagnosis.calls_not_compared
    return Remark(suspect.at, " ".join([f"{text}.", *summaries]))


def untried(suspect: Suspect, why: str, secrets: Sequence[str]) -> Remark:
    return Remark(suspect.at, f"{capitalise_first(located(suspect, secrets))}: {why}.")


def waived(suspect: Suspect, secrets: Sequence[str]) -> Remark:
    return Remark(suspect.at, f"{capitalise_first(located(suspect, secrets))}.")


def not_reached(collectives: Sequence[Collective], secrets: Sequence[str]) -> list[Remark]:
    """Return one remark for each function with collectives that did not run."""
    by_function: dict[tuple[str, str], list[Collective]] = {}
    for collective in collectives:
        by_function.setdefault((collective.file, collective.function), []).append(collective)
    remarks = []
    for (_, function), own in by_function.items():
        first = frame_of(own[0])
        what = capitalise_first(name_call(own[0], secrets)) if len(own) == 1 else f"{len(own)} collectives"
        where = "" if function == "<module>" else f" in {function}()"
        remarks.append(Remark(first, f"{what}{where}{' at' if len(own) == 1 else ', from'} {first.place}."))
    return remarks


def unread(files: Sequence[str]) -> list[Gap]:
    if not files:
        return []
    names = some(os.path.basename(file) for file in files)
    return [Gap(f"the branches of {names}", "whyhang could not follow that source")]
