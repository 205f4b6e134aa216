"""Taking secrets out of what was collected, before anything else sees it."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.model import Process, Snippet
from whyhang.model.secrets import allowed_environment, scrub, scrub_arguments
from whyhang.model.text import valid

_MAX_WORDS, _MAX_WORD = 200, 400


def scrub_process(process: Process, known: Sequence[str]) -> Process:
    meeting = process.rendezvous
    return replace(
        process,
        command=scrub_command(process.command, known),
        environment={name: scrub(value, known) for name, value in allowed_environment(process.environment).items()},
        errors=tuple(replace(error, message=scrub(error.message, known)) for error in process.errors),
        threads=tuple(replace(t, keys=tuple(scrub(key, known) for key in t.keys)) for t in process.threads),
        rendezvous=replace(meeting, address=scrub(meeting.address, known)) if meeting and meeting.address else meeting,
    )


def scrub_command(command: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    words = (valid(word) for word in command[:_MAX_WORDS])
    return tuple(word[:_MAX_WORD] for word in scrub_arguments(words, known))


@functools.lru_cache(maxsize=4096)
def scrub_snippet(snippet: Snippet, known: tuple[str, ...]) -> Snippet:
    return replace(
        snippet,
        text=scrub(snippet.text, known),
        blocks=tuple(replace(block, text=scrub(block.text, known)) for block in snippet.blocks),
        bypasses=tuple(replace(block, text=scrub(block.text, known)) for block in snippet.bypasses),
        later_breaks=tuple(replace(block, text=scrub(block.text, known)) for block in snippet.later_breaks),
    )
