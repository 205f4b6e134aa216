"""The name and version of the package that a file of a live job belongs to, read from the files around it.

Nothing is imported, in the job or here. The caches are keyed by path, so that each folder is read once.
"""

import functools
import os
import re
from typing import NamedTuple

from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text

_MAX_LIST_BYTES = 16 << 20
"""How much of a distribution's list of files is read. That of torch 2.14 has under 2 MB."""
_MAX_HEADER_BYTES = 64 << 10
"""How much of a file is searched for a name or a version."""

_SITE_PACKAGES = re.compile(r".*/(?:site|dist)-packages(?:/[^/]+\.egg)?(?=/)")
_METADATA_SUFFIXES = (".dist-info", ".egg-info", "EGG-INFO")
_SOURCE_FOLDERS = ("src", "python", "lib")
"""The folders in which a project keeps its packages, if not at its top."""

_VERSION = r"(\d[\w.+!-]{0,60})"
_NAME_HEADER = re.compile(r"^Name: ([\w.-]{1,80})\s*$", re.MULTILINE)
_VERSION_HEADER = re.compile(rf"^Version: {_VERSION}\s*$", re.MULTILINE)
_VERSION_VARIABLE = re.compile(rf"^__version__(?:: str)? = (?:version = )?['\"]{_VERSION}['\"]", re.MULTILINE)
_VERSION_SETTING = re.compile(
    rf"^\[(?:project|tool\.poetry)\]\n(?:(?!\[).*\n)*?version ?= ?['\"]{_VERSION}['\"]", re.MULTILINE
)
_VERSION_ALONE = re.compile(rf"\A{_VERSION}\s*\Z")
_VERSION_MODULES = ("__init__.py", "version.py", "_version.py", "__version__.py", "__about__.py")
_VERSION_FILES = ("VERSION", "version.txt")


class Distribution(NamedTuple):
    name: str
    version: str | None


class Location(NamedTuple):
    """Where a package lies."""

    root: str
    """The folder from which it is imported."""
    path: str
    """Its outermost folder with an `__init__.py`, or else its one file. Distributions share a namespace above that."""

    @property
    def import_name(self) -> str:
        return self.path.removeprefix(f"{self.root}/").partition("/")[0].removesuffix(".py")

    @property
    def project(self) -> str:
        """The top folder of the checkout, if it is one."""
        parent, name = os.path.split(self.root)
        return parent if name in _SOURCE_FOLDERS else self.root


@functools.lru_cache(maxsize=4096)
def locate(file: str) -> Location | None:
    """Return where a file's package lies, or None for a script or a module that is not installed."""
    if site := _SITE_PACKAGES.match(file):
        path = site[0]
        for part in file[site.end() + 1 :].split("/"):
            path = f"{path}/{part}"
            if _is_a_package(path):
                break
        return Location(site[0], path)

    outermost = None
    folder = os.path.dirname(file)
    while folder != os.path.dirname(folder):
        if _is_a_package(folder):
            outermost = folder
        elif outermost:
            break
        folder = os.path.dirname(folder)
    return Location(os.path.dirname(outermost), outermost) if outermost else None


@functools.lru_cache(maxsize=4096)
def _is_a_package(folder: str) -> bool:
    return os.path.isfile(f"{folder}/__init__.py")


@functools.lru_cache(maxsize=512)
def distribution_at(location: Location) -> Distribution:
    """Return what an installer has recorded of a package, or else what its source says."""
    for folder in _metadata_folders(location):
        if _has_installed(folder, location):
            headers = _read(f"{folder}/METADATA") or _read(f"{folder}/PKG-INFO") or _read(folder)
            if name := _search(_NAME_HEADER, headers):
                return Distribution(name, _search(_VERSION_HEADER, headers))
    return Distribution(location.import_name, _version_in_the_source(location))


def _metadata_folders(location: Location) -> list[str]:
    """Return the metadata beside a package: first that which is named after it, and the newest before a leftover."""
    found = []
    with suppressed(OSError, ValueError), os.scandir(location.root) as entries:
        for entry in entries:
            if entry.name.endswith(_METADATA_SUFFIXES):
                is_namesake = _is_named_after(entry.path, location)
                found.append((is_namesake, entry.stat().st_mtime if is_namesake else 0, entry.path))
    return [folder for _, _, folder in sorted(found, reverse=True)]


def _is_named_after(metadata_folder: str, location: Location) -> bool:
    name = os.path.basename(metadata_folder).rpartition(".")[0].partition("-")[0]
    return name.lower() == location.import_name.lower()


def _has_installed(metadata_folder: str, location: Location) -> bool:
    """Whether a distribution lists the package. Debian's and some of conda's have no list of their files."""
    relative = location.path.removeprefix(f"{location.root}/")
    if files := _read(f"{metadata_folder}/RECORD", _MAX_LIST_BYTES):
        return any(f"\n{relative}{after}" in f"\n{files}" for after in ("/__init__.py,", ","))
    if top_level := _read(f"{metadata_folder}/top_level.txt"):
        return relative.removesuffix(".py") in top_level.split()
    return _is_named_after(metadata_folder, location)


def _version_in_the_source(location: Location) -> str | None:
    places = [(f"{location.path}/{module}", _VERSION_VARIABLE) for module in _VERSION_MODULES]
    places.append((location.path, _VERSION_VARIABLE))
    places += [(f"{location.path}/{name}", _VERSION_ALONE) for name in _VERSION_FILES]
    if not _SITE_PACKAGES.match(location.path):
        places.append((f"{location.project}/pyproject.toml", _VERSION_SETTING))
        places += [(f"{location.project}/{name}", _VERSION_ALONE) for name in _VERSION_FILES]
    for path, pattern in places:
        if version := _search(pattern, _read(path)):
            return version
    return None


def _search(pattern: re.Pattern[str], text: str) -> str | None:
    match = pattern.search(text)
    return match[1] if match else None


def _read(path: str, most_bytes: int = _MAX_HEADER_BYTES) -> str:
    """Return the beginning of a file, or "" if there is none to read."""
    if os.path.isfile(path):
        with suppressed(OSError), open(path, "rb") as stream:
            return as_text(stream.read(most_bytes))
    return ""
