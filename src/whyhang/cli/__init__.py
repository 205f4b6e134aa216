"""One file a command. Wiring only."""

import os
import sys


def _put_pythonpath_last() -> None:
    """Move the entries of PYTHONPATH to the end of `sys.path`, unless whyhang itself is found through it.

    PYTHONPATH is meant for the job. A `secrets.py` there, or an old environment's packages, must not replace ours.
    """
    pythonpath = os.environ.get("PYTHONPATH")
    if not pythonpath:
        return
    given = [os.path.abspath(entry) for entry in pythonpath.split(os.pathsep)]
    own_entry = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    if own_entry not in given:
        sys.path.sort(key=lambda entry: entry in given)


_put_pythonpath_last()
