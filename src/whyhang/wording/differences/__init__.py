"""What differs between two runs, or between the ranks of one: packages, driver, settings and arguments."""

from whyhang.wording.differences.ranks import between_ranks
from whyhang.wording.differences.runs import between_runs

__all__ = ["between_ranks", "between_runs"]
