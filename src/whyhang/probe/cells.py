"""A notebook's cells have no files. IPython 7 to 9 keeps their text in `linecache`, and we hand that over."""

import linecache
import os
from typing import Iterable, Set

from .state import write

_written: Set[str] = set()


def is_a_cell(file: str) -> bool:
    return "/ipykernel_" in os.path.dirname(file) or file.startswith("<ipython-input-")


def write_cells(files: Iterable[str]) -> None:
    for file in filter(is_a_cell, set(files) - _written):
        entry = linecache.cache.get(file, ())
        if len(entry) == 4 and write("cell", "".join(entry[2]).encode("utf-8", "replace"), os.path.basename(file)):
            _written.add(file)
