"""What a sample could not see, and what would show it."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from whyhang.analysis.stacks import has, in_exit_handler
from whyhang.collect import procfs
from whyhang.collect.observe import Observation
from whyhang.collect.probe_files import BOOT_FOLDER, BOOT_VARIABLE, FOLDER_VARIABLE, Facts
from whyhang.collect.tracing import WHAT, tracing_gap
from whyhang.model.evidence import Gap
from whyhang.model.ranks import name_ranks
from whyhang.model.secrets import scrub

_HISTORY = "the history of collectives and caught errors"


def _name(seen: Sequence[Observation]) -> str:
    ranks = [one.process.rank for one in seen if one.process.rank is not None]
    return name_ranks(ranks) if ranks else f"process {seen[0].stat.pid}"


def _why_unprobed(one: Observation) -> tuple[str, str] | None:
    """The reason and its remedy. None for a process that may be about to start its probe."""
    pid, environment, main = one.stat.pid, one.environment, one.process.main_thread
    folder = environment.get(FOLDER_VARIABLE)
    if not one.process.python or not environment or (main and has(main.stack, "torch/__init__.py", "<module>")):
        return None
    if folder is None or BOOT_VARIABLE not in environment:
        return "its environment was cleared", "Pass PYTHONPATH and the WHYHANG_PROBE_* variables on to it."
    if os.path.exists(f"{folder}/{pid}.facts"):
        return None
    options = itertools.takewhile(lambda word: re.fullmatch(r"-[bBdEiIOPqsSuvx]+m?", word), one.process.command[1:])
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
    if main and (in_exit_handler(main.stack) or has(main.stack, "importlib._bootstrap>")):
        return None  # A stack that changes as it is read loses its outer frames, and may be that of `import torch`.
    return "the probe did not start, or cannot write to its folder", "Point TMPDIR at a local disk with room."


def find_gaps(seen: Sequence[Observation], facts: Mapping[int, Facts], launched: bool) -> list[Gap]:
    """`launched` says that the job was started under `whyhang run`."""
    alive = [one for one in seen if one.process.state != "exited"]
    gaps = []
    trainers = [one for one in alive if one.has_torch or one.process.rank is not None]
    if blind := [one for one in trainers or alive if one.dump.failure]:
        reason = tracing_gap(blind[0].stat.pid, launched) or Gap(WHAT, blind[0].dump.failure or "")
        gaps.append(Gap(f"{WHAT} of {_name(blind)}", reason.why, reason.remedy))
    elif refused := [one for one in alive if one.dump.failure and tracing_gap(one.stat.pid)]:
        gaps += filter(None, [tracing_gap(refused[0].stat.pid, launched)])
    unprobed = [one for one in alive if one.has_torch and not one.process.probed and not one.stat.forked]
    if not launched:
        remedy = "`whyhang run -- COMMAND` records them, and shows where a job went wrong, not only where it is stuck."
        gaps.append(Gap(_HISTORY, "the job was not started under whyhang", remedy))
    elif missed := [(one, cause) for one in unprobed if (cause := _why_unprobed(one))]:
        gaps.append(Gap(f"{_HISTORY} of {_name([one for one, _ in missed])}", *missed[0][1]))
    silent = [one for one in alive if one.stat.pid in facts and facts[one.stat.pid].joined and not one.process.history]
    if silent := [one for one in silent if one.process.state == "alive"]:
        why = "its probe did not answer, as when the GIL is held"
        if facts[silent[0].stat.pid].lost_count:
            why = "without a Flight Recorder, they cannot be counted after DDP's `join`"
        gaps.append(Gap(f"the collectives of {_name(silent)}", why))
    failures = {part: scrub(why) for one in facts.values() for part, why in one.failures.items()}
    return gaps + [Gap(f"one part of the probe ({part})", why, "Please report this.") for part, why in failures.items()]
