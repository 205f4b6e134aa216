"""Finding a process that uses torch without the probe, and why."""

import itertools
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from whyhang.collect import procfs
from whyhang.collect.probe_files import BOOT_FOLDER, BOOT_VARIABLE, FOLDER_VARIABLE
from whyhang.knowledge.stacks import has, in_exit_handler
from whyhang.model import Stack


def first_unprobed(tree: Sequence[procfs.Stat], training: Collection[int]) -> tuple[int, str, str] | None:
    """Its pid, the reason and the remedy. The helpers of a process that trains with the probe do not matter."""
    covered = set(training)
    for entry in tree:
        if entry.parent in covered:
            covered.add(entry.pid)
        uses_torch = entry.pid not in covered and not entry.forked and all(procfs.libraries(entry.pid))
        if uses_torch and (cause := why_unprobed(entry.pid, procfs.environment(entry.pid))):
            return entry.pid, *cause
    return None


def why_unprobed(pid: int, environment: Mapping[str, str], stack: Stack = ()) -> tuple[str, str] | None:
    """The reason and its remedy. None for a process that may be about to start its probe."""
    folder = environment.get(FOLDER_VARIABLE)
    if not environment or has(stack, "torch/__init__.py", "<module>"):
        return None
    if folder is None or BOOT_VARIABLE not in environment:
        return "its environment was cleared", "Pass PYTHONPATH and the WHYHANG_PROBE_* variables on to it."
    if any(os.path.exists(f"{folder}/{pid}.{kind}") for kind in ("importing", "facts")):
        return None
    options = itertools.takewhile(lambda word: re.fullmatch(r"-[bBdEiIOPqsSuvx]+m?", word), procfs.command(pid)[1:])
    flags = "".join(options)
    installed = re.search(r" (/.*/(?:site|dist)-packages)/torch/", procfs.read(f"/proc/{pid}/maps"))
    target = shlex.quote(installed[1]) if installed else "SITE-PACKAGES"
    way_in = f"once for this environment: cp {shlex.quote(f'{BOOT_FOLDER}/whyhang.pth')} {target}/"
    if "S" in flags:
        return "Python was started with -S", "Drop that option."
    if flag := next((flag for flag in "IE" if flag in flags), None):
        return f"Python was started with -{flag}", f"Drop that option, or run this {way_in}"
    if BOOT_FOLDER not in environment.get("PYTHONPATH", "").split(os.pathsep):
        return "PYTHONPATH was overwritten", f"Add to it instead (`PYTHONPATH=.:$PYTHONPATH`), or run this {way_in}"
    if not environment["PYTHONPATH"].startswith(BOOT_FOLDER):
        why = "the probe did not start, as when another sitecustomize comes first on PYTHONPATH"
        return why, f"Put $PYTHONPATH first where it is set, or run this {way_in}"
    if in_exit_handler(stack) or has(stack, "importlib._bootstrap>"):
        return None  # A stack that changes as it is read loses its outer frames, and may be that of `import torch`.
    return "the probe did not start, or cannot write to its folder", "Point TMPDIR at a local disk with room."
