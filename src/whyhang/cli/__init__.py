"""One file a command. Wiring only."""

import os
import sys


def _put_pythonpath_last() -> None:
    """It is meant for the job. A `secrets.py` there, or an old environment's packages, must not replace ours."""
    given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if os.environ.get("PYTHONPATH") and os.path.abspath(os.path.join(__file__, "..", "..", "..")) not in given:
        sys.path.sort(key=lambda entry: entry in given)


_put_pythonpath_last()
