"""Where a journal is and how it is laid out, for the probe that writes it and the supervisor that reads it."""

import os
import struct

LOCATION = "journals"
"""The file in the probes' folder that has the path of the supervisor's memfd."""
PART_BYTES = 1 << 19
"""The size of each process's part of the memfd, which its pid locates: a ring of records, and then lines of JSON."""
RING = 1024
RECORD = struct.Struct("6Q")
"""A call's row, its number in its log, the steps, batches and passes until then, and its number in the journal.

The last is written last, and is 0 in a record that is unused or half written.
"""
ROWS_AT = RING * RECORD.size
"""The offset of the first row. A row is a place, a stack or a call, and is known by its offset."""


def memfd_name(folder: str) -> str:
    return os.path.basename(folder)
