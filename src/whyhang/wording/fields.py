"""What the fields of a template stand for. Each is None where the fact does not say."""

from collections.abc import Callable, Sequence

from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.reasons import is_out_of_memory
from whyhang.knowledge.stacks import name_of
from whyhang.model import Conclusion, Event, Fact, Quote, State
from whyhang.model.quantities import duration
from whyhang.model.ranks import name_ranks
from whyhang.wording import nouns, waits
from whyhang.wording.gpus import describe_gpus
from whyhang.wording.templates import fill

_Forms = dict[str, Callable[[], str | None]]


def cite(line: Event | Quote) -> str:
    quote = line.quote if isinstance(line, Event) else line
    return f"{quote.file}:{quote.line}: {line.text}" if quote else line.text


def field(fact: Fact, conclusion: Conclusion, name: str, form: str) -> str | None:
    """A name that is not listed here, or has the form `any`, is a value of the fact's events."""
    job, evidence_source, processes = (
        conclusion.job,
        conclusion.evidence_source,
        [s.process for s in fact.states if s.process],
    )
    hosts = sorted(filter(None, {*(p.host for p in processes), *(event.host for event in fact.events[:1])}))
    call, at, block = fact.other_call if name == "other_call" else fact.call, fact.at, fact.block
    calls = {"op": call.op, "a": nouns.a(call.op), "": nouns.describe_call(call)} if call else {}
    if call and form == "apart":
        calls[form] = nouns.tell_apart(call, fact.call if name == "other_call" else fact.other_call)
    fields: _Forms = {
        "ranks": lambda: _counted(name_ranks(fact.ranks), len(set(fact.ranks)), form),
        "others": lambda: _counted(name_ranks(fact.others), len(set(fact.others)), form),
        "crowd": lambda: _counted(*nouns.state_group(fact.states), form) if fact.states else None,
        "who": lambda: _state(fact.states[:1], form),
        "whom": lambda: _state(fact.states[1:2], form),
        "pids": lambda: " ".join(str(p.pid) for p in processes[: 1 if form == "first" else 8] if p.pid) or None,
        "hosts": lambda: nouns.clip(", ".join(hosts), 60) or None,
        "call": lambda: nouns.describe_call(call, *fact.others[:1]) if call and form == "peer" else calls.get(form),
        "other_call": lambda: calls.get(form),
        "group": lambda: None if fact.group is None else nouns.name_group(job, fact.group),
        "stack": lambda: nouns.chain(job, fact.stack) if fact.stack or form == "always" else None,
        "at": lambda: {"": at.place, "file": at.basename, "function": name_of(at)}[form] if at else None,
        "branch": lambda: (str(block.line) if form else f"`{nouns.clip(block.text, 70)}`") if block else None,
        "error": lambda: _error(fact, form),
        "status": lambda: nouns.describe_status(fact.number),
        "number": lambda: _number(fact.number, form),
        "total": lambda: _number(fact.total, form),
        "names": lambda: _names(fact.names, form),
        "line": lambda: next(e.quote.file if form and e.quote else cite(e) for e in fact.events),
        "check": lambda: getattr(fact.check, form) or None,
        "gpus": lambda: "\n".join(describe_gpus(job, processes)),
        "remedy": lambda: fill(waits.remedy(fact.states), lambda *asked: field(fact, conclusion, *asked)),
        "framework": lambda: getattr(framework_call(fact.stack, fact.names[0]), form, "") or None,
        "tracing": lambda: next((gap.remedy for gap in job.evidence.gaps if gap.kind == "stacks"), None) or None,
        # These hold no text. They choose between sentences by how the job was seen.
        "live": lambda: _when(evidence_source.live),
        "launched": lambda: _when(evidence_source.launched or evidence_source.has_a_report),
        "logged": lambda: _when(evidence_source.reported),
        "all_probed": lambda: _when(evidence_source.launched and all(process.probed for process in job.ranks.values())),
        "nodes": lambda: _when(len(job.evidence.machines) > 1),
    }
    return fields[name]() if name in fields and form != "any" else _value(fact.events, name, form)


def _when(holds: bool) -> str | None:
    return "" if holds else None


def _counted(name: str, count: int, form: str) -> str | None:
    """`is/are` adds the verb, and `=its/their` gives that word alone."""
    word = form.removeprefix("=").split("/")[-(count != 1)]
    return None if not count else word if form.startswith("=") else f"{name} {word}".strip()


def _state(states: Sequence[State], form: str) -> str | None:
    forms: _Forms = {
        "": lambda: nouns.who(states[0]),
        "owner": lambda: nouns.who(states[0]).rpartition("of ")[2],
        "at": lambda: nouns.where(states[0]),
        "doing": lambda: waits.doing(states[0]),
        "awaits": lambda: waits.awaited(states[0]),
        "native": lambda: waits.native_call(states[0]),
        "remedy": lambda: waits.REMEDIES.get(states[0].wait.variety),
        "also": lambda: waits.circumstances(states[0]),
        "exit": lambda: nouns.describe_exit(states[0].process) if states[0].process else None,
        "line": lambda: f"{q.file}:{q.line}" if states[0].thread and (q := states[0].thread.quote) else None,
    }
    return forms[form]() if states else None


def _error(fact: Fact, form: str) -> str | None:
    if (error := fact.error) is None or form == "thread":
        return error.thread if error and error.thread != "MainThread" else None
    named = f"{error.type} ({nouns.gist(error, 90 if form == 'had' else 240)})"
    had = "ran out of memory" if is_out_of_memory(error) else f"had {named}"
    return {"": nouns.describe_error(error), "had": had, "named": named}[form]


def _number(number: float | None, form: str) -> str | None:
    if number is None:
        return None
    return {"": f"{number:.0f}", "hex": f"{int(number):x}", "time": duration(number), "known": ""}[form]


def _names(given: Sequence[str], form: str) -> str | None:
    """The form joins them, or is the place of the one that is meant."""
    names = [name.replace("<module>", "the main program").strip() for name in given]
    if form in ("sleep", "a"):
        return waits.SLEEPS.get(names[0], "asleep") if form == "sleep" else nouns.a(" or ".join(names))
    return names[int(form)] if form.isdigit() else nouns.clip((form or ", ").join(names), 120) or None


def _value(events: Sequence[Event], name: str, form: str) -> str | None:
    event = next((event for event in events[: None if form == "any" else 1] if name in event.values), None)
    if event is None:
        return None
    value, seconds = event.values[name], (event.number(name) or 0) / 1000
    return {"ms": duration(seconds), "lower": value.lower(), "list": f"[{value}]"}.get(form, value)
