"""The probe needs PYTHONPATH. Where the user had none, a launch script must still get the path that it would have."""

import contextlib
import glob
import os
import re
from collections.abc import Mapping, Sequence

from whyhang.collect.deadline import within
from whyhang.collect.probe_files import BOOT_FOLDER
from whyhang.model import Evidence
from whyhang.model.text import as_text

EMPTY_VARIABLE = "WHYHANG_PROBE_FOR_EMPTY"
"""The probe's folder stands where the shell would have put nothing. Between other entries, that means the working
folder. `probe/boot/sitecustomize.py` reads this and the next."""
DEFAULT_VARIABLE = "WHYHANG_PROBE_FOR_DEFAULT"
"""The probe's folder stands where the shell would have put this, the X of `${PYTHONPATH:-X}`."""

_DEADLINE_S = 2.0
_SCRIPT_BYTES = 1 << 16
_LEADING_WORDS = 12
"""The launch script comes early in a command, after the likes of `env`, `nohup` and `bash -e`."""
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SHEBANG = re.compile(r"#![^\n]{0,80}\b(?:ba|da|z|k)?sh\b")
_EXPANSION = re.compile(
    r"PYTHONPATH=\S{0,400}?\$\{?PYTHONPATH\b(?:(?P<if_set>:?\+)|:?[-=](?P<default>(?:\$\{PWD\}|[^}\n]){0,400})\})?"
    r"|(?P<tested>-[zn] \"?\$\{?PYTHONPATH\b)"
    r"|\$\{PYTHONPATH:?=(?P<assigned>(?:\$\{PWD\}|[^}\n]){0,400})\}"
)
_WORKING_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")


def with_the_probe(environment: Mapping[str, str], command: Sequence[str]) -> dict[str, str]:
    others = {name: value for name, value in environment.items() if name not in (EMPTY_VARIABLE, DEFAULT_VARIABLE)}
    if given := environment.get("PYTHONPATH"):
        return others | {"PYTHONPATH": f"{BOOT_FOLDER}{os.pathsep}{given}"}
    script = ""
    with contextlib.suppress(OSError):
        script = within(_DEADLINE_S, lambda: _shell_code(command))
    return others | {"PYTHONPATH": BOOT_FOLDER} | _stands_for(script)


def _stands_for(script: str) -> dict[str, str]:
    """Only the first use of the variable finds it unset."""
    first = _EXPANSION.search(re.sub(r"(?<!\S)#.*", "", script))
    if first is None:
        return {EMPTY_VARIABLE: "1"}
    if first["if_set"] or first["tested"]:
        return {}
    default = _WORKING_FOLDER.sub(".", first["default"] or first["assigned"] or "").replace('"', "").replace("'", "")
    if re.search(r"[$`~\0]", default):
        return {}  # Only the shell knows its value.
    return {DEFAULT_VARIABLE: default} if default else {EMPTY_VARIABLE: "1"}


def _shell_code(command: Sequence[str]) -> str:
    """The text of `sh -c`, and the start of the shell scripts that the command names."""
    texts, after_a_shell = [], False
    for word in command[:_LEADING_WORDS]:
        text = _start_of(word)
        if _SHEBANG.match(text) or (after_a_shell and not word.endswith(".py")):
            texts.append(text or word)
        after_a_shell = os.path.basename(word) in _SHELLS or (after_a_shell and not text)
    return "\n".join(texts)


def _start_of(path: str) -> str:
    """Never of a pipe, whose bytes are the job's."""
    if not os.path.isfile(path):
        return ""
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return as_text(stream.read(_SCRIPT_BYTES))
    return ""


def lost_default(evidence: Evidence) -> tuple[str, ...]:
    """A note, if a job died for want of a module of its own that a default PYTHONPATH might have given it."""
    program = os.path.basename(evidence.command[0]) if evidence.command else ""
    if os.environ.get("PYTHONPATH") or program.startswith(("python", "torchrun")):
        return ()
    errors = (error for process in evidence.processes for error in process.errors if error.fate == "fatal")
    missing = next(filter(None, (_MISSING_MODULE.match(error.message) for error in errors)), None)
    with contextlib.suppress(OSError):
        if missing and (folder := within(_DEADLINE_S, lambda: _folder_with(missing[1]))):
            return (
                f"`{missing[1]}` is in `{folder}`. whyhang sets PYTHONPATH to load its probe, so a launch script's "
                f"default for an unset one does not apply. If yours has one, use "
                f"`PYTHONPATH={folder} whyhang run ...`.",
            )
    return ()


def _folder_with(module: str) -> str | None:
    """The working folder, or one just below it."""
    patterns = (f"{module}.py", f"{module}/*.py", f"*/{module}.py", f"*/{module}/*.py")
    for pattern in patterns:
        if found := next(glob.iglob(pattern), None):
            return found.partition("/")[0] if pattern.startswith("*") else "."
    return None
