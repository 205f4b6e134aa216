"""The probe needs PYTHONPATH. Where the user had none, a launch script must still get the path that it would have."""

import glob
import os
import re
from collections.abc import Mapping, Sequence

from whyhang.collect.deadline import within
from whyhang.collect.probe_files import BOOT_FOLDER
from whyhang.knowledge.libraries import LAUNCHERS
from whyhang.model import Evidence
from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text

EMPTY_VARIABLE = "WHYHANG_PROBE_FOR_EMPTY"
"""The probe's folder stands where the shell would have put nothing. Between other entries, that means the working
folder. `probe/boot/sitecustomize.py` reads this and the next."""
DEFAULT_VARIABLE = "WHYHANG_PROBE_FOR_DEFAULT"
"""The probe's folder stands where the shell would have put this, the X of `${PYTHONPATH:-X}`."""

_DEADLINE_S = 2.0
"""How long a file system has to answer. A dead mount must not keep the job from starting."""
_SCRIPT_BYTES = 1 << 16
"""How much of a launch script is read."""
_LEADING_WORDS = 12
"""The launch script comes early in a command, after the likes of `env`, `nohup` and `bash -e`."""
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SHEBANG = re.compile(r"#![^\n]{0,80}\b(?:ba|da|z|k)?sh\b")
_EXPANSION = re.compile(
    r"PYTHONPATH=\S{0,400}?\$\{?PYTHONPATH\b(?:(?P<if_set>:?\+)|:?[-=](?P<default>(?:\$\{PWD\}|[^}\n]){0,400})\})?"
    r"|(?P<tested>-[zn] \"?\$\{?PYTHONPATH\b)"
    r"|\$\{PYTHONPATH:?=(?P<assigned>(?:\$\{PWD\}|[^}\n]){0,400})\}"
)
"""A use of PYTHONPATH in shell code whose result depends on whether it is set."""
_COMMENT = re.compile(r"(?<!\S)#.*")
_NEEDS_A_SHELL = re.compile(r"[$`~\0]")
_WORKING_FOLDER = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")


def with_the_probe(environment: Mapping[str, str], command: Sequence[str]) -> dict[str, str]:
    """Return the environment with the probe's folder first on PYTHONPATH."""
    others = {name: value for name, value in environment.items() if name not in (EMPTY_VARIABLE, DEFAULT_VARIABLE)}
    given = environment.get("PYTHONPATH")
    if given:
        return others | {"PYTHONPATH": f"{BOOT_FOLDER}{os.pathsep}{given}"}
    script = ""
    with suppressed(OSError):
        script = within(_DEADLINE_S, lambda: _shell_code(command))
    return others | {"PYTHONPATH": BOOT_FOLDER} | _what_the_probe_replaces(script)


def _what_the_probe_replaces(script: str) -> dict[str, str]:
    """Return the variable that tells the probe what this script would have made of an unset PYTHONPATH."""
    first_use = _EXPANSION.search(_COMMENT.sub("", script))  # Only the first use finds it unset.
    if first_use is None:
        return {EMPTY_VARIABLE: "1"}
    if first_use["if_set"] or first_use["tested"]:
        return {}
    default = first_use["default"] or first_use["assigned"] or ""
    default = _WORKING_FOLDER.sub(".", default).replace('"', "").replace("'", "")
    if _NEEDS_A_SHELL.search(default):
        return {}  # Only the shell knows its value.
    return {DEFAULT_VARIABLE: default} if default else {EMPTY_VARIABLE: "1"}


def _shell_code(command: Sequence[str]) -> str:
    """Return the text of `sh -c`, and the start of the shell scripts that the command names."""
    texts = []
    follows_a_shell = False
    for word in command[:_LEADING_WORDS]:
        file_text = _start_of_file(word)
        if _SHEBANG.match(file_text) or (follows_a_shell and not word.endswith(".py")):
            texts.append(file_text or word)
        if os.path.basename(word) in _SHELLS:
            follows_a_shell = True
        elif file_text:
            follows_a_shell = False  # The rest are the script's own arguments.
    return "\n".join(texts)


def _start_of_file(path: str) -> str:
    """Return the start of a regular file. A pipe is never read, since its bytes are the job's."""
    if not os.path.isfile(path):
        return ""
    with suppressed(OSError), open(path, "rb") as stream:
        return as_text(stream.read(_SCRIPT_BYTES))
    return ""


def lost_default_notes(evidence: Evidence) -> tuple[str, ...]:
    """Return a note if a job died for want of a module of its own that a default PYTHONPATH might have given it."""
    if os.environ.get("PYTHONPATH") or _is_no_script(evidence.command):
        return ()
    module = _missing_module(evidence)
    if module is None:
        return ()
    folder = None
    with suppressed(OSError):
        folder = within(_DEADLINE_S, lambda: _folder_with(module))
    if not folder:
        return ()
    note = (
        f"`{module}` is in `{folder}`. whyhang sets PYTHONPATH to load its probe, so a launch script's "
        f"default for an unset one does not apply. If yours has one, use `PYTHONPATH={folder} whyhang run ...`."
    )
    return (note,)


def _is_no_script(command: Sequence[str]) -> bool:
    """Whether the command is Python or a launcher written in it, so that no shell could have set a default."""
    program = os.path.basename(command[0]) if command else ""
    return program.startswith("python") or any(program.startswith(launcher.scripts) for launcher in LAUNCHERS)


def _missing_module(evidence: Evidence) -> str | None:
    """Return the first module that a process died for want of."""
    for process in evidence.processes:
        for error in process.errors:
            match = _MISSING_MODULE.match(error.message)
            if match and error.fate == "fatal":
                return match[1]
    return None


def _folder_with(module: str) -> str | None:
    """Return the working folder, or one just below it, if the module is there."""
    for pattern in (f"{module}.py", f"{module}/*.py"):
        if next(glob.iglob(pattern), None):
            return "."
    for pattern in (f"*/{module}.py", f"*/{module}/*.py"):
        found = next(glob.iglob(pattern), None)
        if found:
            return found.partition("/")[0]
    return None
