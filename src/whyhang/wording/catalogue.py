"""The words of every kind of fact, gathered from the tables that hold them."""

from whyhang.knowledge.words import Words
from whyhang.wording import of_collectives, of_endings, of_gpu_waits, of_logs, of_machines, of_reasons, of_threads

WORDS: dict[str, Words] = {
    **of_collectives.WORDS,
    **of_threads.WORDS,
    **of_endings.WORDS,
    **of_machines.WORDS,
    **of_logs.WORDS,
    **of_reasons.WORDS,
    **of_gpu_waits.WORDS,
}
"""The words for each `Fact.kind`."""
