"""Python runs this at start-up, because `whyhang run` puts its folder on PYTHONPATH. Python 2 must parse it."""

import os
import sys


def _run_the_one_we_shadow():
    # type: () -> None
    here = os.path.dirname(os.path.normpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != here]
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
_run_the_one_we_shadow()
