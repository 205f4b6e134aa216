"""Which files and how much traffic are a process's housekeeping, and so show no work.

Two questions rest on this. `collect/activity.py` asks whether a thread of a stalled job works. `supervise/effort.py`
asks whether a process that was told to end is still saving something. Their lists of log files differ:

- A `.jsonl` or `.csv` file that grows during a stall may be the job's product, as when it prepares a data set. After
  the signal to end, it is the metrics of a job that trains on, and no checkpoint.
- A file that is named like printed output (`.out`, `stderr`) is a log during a stall. After the signal to end it may
  receive an archive from `tar` or `gzip`, so there the descriptor and the rate decide, and not the name.
"""

import os
import re

BULK_BYTES_PER_S = 16_000
"""More than heartbeats, metrics and progress bars come to."""

_LOG_DURING_A_STALL = re.compile(
    r"\.(log|out|err)$|(^|[/_.-])(logs?|stdout|stderr|heartbeat|tfevents)([_.-][^/]*)?$", re.I
)
_LOG_WHILE_SAVING = re.compile(r"\.(log|jsonl|csv|wandb)$|tfevents|heartbeat", re.I)


def is_log_during_a_stall(path: str) -> bool:
    """Whether the file's name says that writing to it is no work."""
    return _LOG_DURING_A_STALL.search(path) is not None


def is_log_while_saving(path: str) -> bool:
    """Whether the file's name says that it is no checkpoint."""
    return _LOG_WHILE_SAVING.search(os.path.basename(path)) is not None
