"""Python runs this at start-up, because `whyhang run` puts its folder on PYTHONPATH. Python 2 must parse it."""

import os
import sys


def _leave_the_path():
    # type: () -> None
    """Put what a launch script would have had in our folder's place. See supervise/pythonpath.py."""
    here = os.path.dirname(os.path.normpath(__file__))
    default = os.environ.get("WHYHANG_PROBE_FOR_DEFAULT")
    if default:
        instead = default.split(os.pathsep)
    elif "WHYHANG_PROBE_FOR_EMPTY" in os.environ and os.pathsep in os.environ.get("PYTHONPATH", ""):
        instead = [os.curdir]
    else:
        instead = []
    try:
        instead = [os.path.abspath(entry) for entry in instead]
    except OSError:  # The working folder has been deleted.
        instead = []
    path = []  # type: list[str]
    for entry in sys.path:
        path += [one for one in instead if one not in path] if os.path.normpath(entry) == here else [entry]
    sys.path[:] = path


def _run_the_one_we_shadow():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if not str(error).rstrip("'").endswith(("named sitecustomize", "named 'sitecustomize")):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


try:
    __import__("whyhang_boot")
except Exception:  # An interpreter that is too old runs unprobed.
    pass
_leave_the_path()
_run_the_one_we_shadow()
