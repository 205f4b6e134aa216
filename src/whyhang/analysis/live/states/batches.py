"""Whether some ranks have read fewer batches than others."""

from collections.abc import Sequence

from whyhang.model import Fact, Job


def unequal_batches(job: Job, ranks: Sequence[int], others: Sequence[int]) -> Fact | None:
    """Return the counts of batches, if `others` have read fewer, and not because `ranks` have read more loaders."""
    if not ranks or not others or ranks[0] not in job.ranks or others[0] not in job.ranks:
        return None
    more = job.ranks[ranks[0]]
    fewer = job.ranks[others[0]]
    if more.batches is None or fewer.batches is None or fewer.batches >= more.batches:
        return None
    if (more.passes or 0) > (fewer.passes or 0):
        return None
    return Fact("batches", ranks[:1], others[:1], number=fewer.batches, total=more.batches)
