"""The third-party packages that a live job's stacks pass through, with their versions and the text of those lines."""

import filecmp
import functools
import os
import tokenize
from collections.abc import Collection, Sequence

from whyhang.collect.distributions import Distribution, Location, distribution_at, locate
from whyhang.collect.scrubbing import scrub_snippet
from whyhang.collect.source import MAX_BYTES, has_changed
from whyhang.knowledge.libraries import WELL_KNOWN_PACKAGES
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import own_code
from whyhang.model import Frame, Package, Process, Snippet
from whyhang.model.debugging import suppressed

_MAX_LINE_CHARACTERS = 200
_MAX_LINES = 300
"""The most lines that are saved of one package."""


def find_packages(processes: Sequence[Process], directory: str, secrets: tuple[str, ...]) -> tuple[Package, ...]:
    """Return the packages on the stacks of this machine's processes. `directory` is the job's working directory."""
    stacks = {stack for process in processes for stack in process.stacks}
    outermost = {frame for stack in stacks for frame in own_code(stack)[-1:]}
    scripts = {os.path.join(directory, frame.file) for frame in outermost if frame.function == "<module>"}
    age_s = max((process.age_s for process in processes if process.age_s is not None), default=None)

    frames_in: dict[Location, list[Frame]] = {}
    for frame in {frame for stack in stacks for frame in stack}:
        if not os.path.isabs(frame.file) or package_of(frame.file) in ("stdlib", "whyhang"):
            continue
        if location := locate(frame.file):
            frames_in.setdefault(location, []).append(frame)

    packages = []
    for location, frames in sorted(frames_in.items()):
        if package_of(frames[0].file):
            release = distribution_at(location)
        elif _is_a_checkout(location, scripts, directory):
            release = _release_of_checkout(location, frames, roots={other.root for other in frames_in})
        else:
            continue
        packages.append(_package(location.path, release, frames, age_s=age_s, secrets=secrets))
    return tuple(packages)


def _is_a_checkout(location: Location, scripts: Collection[str], directory: str) -> bool:
    """Whether a package that is not installed is of another project than the one that the job was started in."""
    if any(_is_within(path, location.project) for path in (*scripts, directory)):
        return False
    if location.import_name in WELL_KNOWN_PACKAGES or distribution_at(location).version:
        return True
    own_folders = [directory, *map(os.path.dirname, scripts)]
    return not any(_is_within(location.path, folder) for folder in own_folders)


def _release_of_checkout(location: Location, frames: Sequence[Frame], roots: Collection[str]) -> Distribution:
    """Return what a checkout says of itself, or else the installed release of which it is a copy, in these frames."""
    own = distribution_at(location)
    if own.version:
        return own
    files = {frame.file.removeprefix(location.root) for frame in frames}
    for root in sorted(set(roots) - {location.root}):
        with suppressed(OSError):
            if all(filecmp.cmp(location.root + file, root + file, shallow=False) for file in files):
                return distribution_at(Location(root, root + location.path.removeprefix(location.root)))
    return own


def _is_within(path: str, folder: str) -> bool:
    return bool(folder) and f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _package(
    path: str, release: Distribution, frames: Sequence[Frame], *, age_s: float | None, secrets: tuple[str, ...]
) -> Package:
    if any(has_changed(file, age_s) for file in {frame.file for frame in frames}):
        return Package(path, release.name)  # What is on disk now may not be what the job runs.
    lines = []
    for file, line in sorted({(frame.file, frame.line) for frame in frames})[:_MAX_LINES]:
        if text := _read_line(file, line):
            lines.append(scrub_snippet(Snippet(file, line, text), secrets))
    return Package(path=path, name=release.name, version=release.version, lines=tuple(lines))


@functools.lru_cache(maxsize=4096)
def _read_line(file: str, line: int) -> str:
    """Return the text of a line, or "". Parsing every library's files, as for the user's, would take seconds."""
    with suppressed(OSError, SyntaxError, ValueError):
        if os.path.isfile(file) and os.path.getsize(file) <= MAX_BYTES:
            with tokenize.open(file) as stream:
                text = next((text for number, text in enumerate(stream, start=1) if number == line), "")
            return text.strip()[:_MAX_LINE_CHARACTERS]
    return ""
