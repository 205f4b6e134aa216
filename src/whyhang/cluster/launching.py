"""Starting a part of whyhang as a process of its own, here or on another node."""

import sys


def module_command(module: str) -> list[str]:
    """Return the command that runs a module's `main`.

    Unlike `python -m`, it does not let a file in the job's folder, such as `queue.py`, stand in for a module.
    """
    unshadow = "sys.path[:] = filter(None, sys.path)"
    return [sys.executable, "-c", f"import sys; {unshadow}; import {module} as m; sys.exit(m.main())"]
