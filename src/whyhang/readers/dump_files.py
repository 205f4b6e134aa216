"""Which files are Flight Recorder dumps, and whose. A dump does not say which rank wrote it; only its name does."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from whyhang.model import InputError
from whyhang.model.ranks import MAX_RANKS

logger = logging.getLogger(__name__)

_HEAD_BYTES = 512
"""How much of a file is read to tell whether it is a dump."""
_CUT_JSON_BYTES = 40
"""JSON that is shorter than this may have been cut before the first key by which a dump is known."""
_RANKS_PER_FILE = 2
"""Where no dump gives the world size, the dumps of up to half the ranks are taken to be missing."""

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_KEYS = rb"entries|pg_config|pg_status|nccl_version|comm_lib_version|nccl_comm_state"
_PICKLED_DUMP = re.compile(rb"\x80[\x02-\x05].{0,200}?(?:%s)" % _KEYS, re.DOTALL)
_JSON_DUMP = re.compile(rb'\s*\{\s*(?:"version"\s*:\s*"[\d.]+"\s*,\s*)?"(?:%s)"\s*:' % _KEYS)
_EXTENSION = re.compile(r"\.(?:json|pkl|pickle|dump|bin)$")
_NUMBER = re.compile(r"[0-9]+")
_RANK = re.compile(r"rank[_.-]?([0-9]+)", re.IGNORECASE)
_NUMBERED = re.compile(r"(?P<prefix>.*?)(?P<number>[0-9]+)")


class ChosenFiles(NamedTuple):
    dumps: list[Path]
    strays: list[Path]
    """Files that are neither dumps nor named like them."""


def looks_like_dump(path: Path) -> bool:
    """Whether a file begins as a dump does. Any pickle counts, so that a hostile one is refused, not read as a log."""
    head = _head(path)
    if head is None:
        return False
    if _PICKLE.match(head) or _JSON_DUMP.match(head):
        return True
    # A rank that died while writing leaves nothing to recognise but a name like its neighbours'.
    return _may_be_cut_short(head) and _is_named_like_a_dump(path)


def _may_be_cut_short(head: bytes) -> bool:
    if head in (b"", b"\x80") or head.startswith(b"\0"):
        return True
    return head.startswith(b"{") and len(head) < _CUT_JSON_BYTES


def _is_named_like_a_dump(path: Path) -> bool:
    name = _NUMBERED.fullmatch(_stem(path))
    if not name:
        return False
    prefix = name["prefix"]
    if "trace" in prefix or "dump" in prefix:
        return True
    own = int(name["number"])
    extension = path.name[name.end() :]
    neighbours = {0, 1, own + 1, max(own - 1, 0)}
    return any(_is_dump(path.with_name(f"{prefix}{number}{extension}")) for number in neighbours)


def choose_dumps(paths: Sequence[Path]) -> ChosenFiles:
    """Return the dumps among these files and in these folders, and the files that are none."""
    files = _list_files(paths)

    # Where a rank wrote both forms, the pickle also has the frames.
    pickle_stems = {path.with_name(_stem(path)) for path in files if path.suffix != ".json"}
    wanted = [path for path in files if path.suffix != ".json" or path.with_suffix("") not in pickle_stems]

    patterns = {_name_pattern(path) for path in wanted if _is_dump(path)}
    chosen = ChosenFiles([], [])
    for path in wanted:
        if not patterns or _name_pattern(path) in patterns:
            chosen.dumps.append(path)
        else:
            chosen.strays.append(path)
    return chosen


def _list_files(paths: Sequence[Path]) -> list[Path]:
    """Return each file once, with a folder replaced by what looks like a dump in it."""
    files: list[Path] = []
    for path in paths:
        try:
            if path.is_dir():
                files.extend(file for file in sorted(path.iterdir()) if looks_like_dump(file))
            else:
                files.append(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return list(dict.fromkeys(files))


def ranks_of(paths: Sequence[Path], world_size: int | None) -> list[int | None]:
    """Return each dump's rank, by the first reading of the names that gives each a rank of its own within the job."""
    candidates = list(_possible_ranks(paths))
    distinct = [ranks for ranks in candidates if len(set(ranks)) == len(ranks) and max(ranks) < MAX_RANKS]
    limit = world_size or _RANKS_PER_FILE * len(paths)
    for ranks in distinct:
        if max(ranks) < limit:
            return list(ranks)
    if distinct:
        return list(distinct[0])
    if len(paths) == 1:
        return [None]

    if candidates:
        _refuse_two_of_one_rank(paths, candidates[0])
    nameless = next((path for path in paths if not _NUMBER.search(path.name)), paths[0])
    raise InputError(f"Cannot tell which rank wrote {nameless}: end its name with the rank, as torch does.")


def _refuse_two_of_one_rank(paths: Sequence[Path], ranks: Sequence[int]) -> None:
    first_of: dict[int, Path] = {}
    for path, rank in zip(paths, ranks, strict=True):
        first = first_of.setdefault(rank, path)
        if first != path:
            raise InputError(f"{first} and {path} are both rank {rank}'s dump: give the dumps of one hang.")


def _possible_ranks(paths: Sequence[Path]) -> Iterator[list[int]]:
    """Yield the files' ranks by each way of reading their names, the likeliest first."""
    stems = [_stem(path) for path in paths]
    labelled = [_RANK.findall(stem) for stem in stems]
    if all(labelled):
        yield [int(found[-1]) for found in labelled]

    numbers = [_NUMBER.findall(stem) for stem in stems]
    if all(numbers):
        last_numbers = [found[-1] for found in numbers]
        yield [int(digits) for digits in last_numbers]
        yield from _without_common_digits(last_numbers)
        fewest = min(len(found) for found in numbers)
        for from_end in range(2, fewest + 1):
            yield [int(found[-from_end]) for found in numbers]

    folders = [_RANK.findall(path.parent.name) for path in paths]
    if all(folders):
        yield [int(found[-1]) for found in folders]


def _without_common_digits(numbers: Sequence[str]) -> Iterator[list[int]]:
    """Yield the numbers with ever more of their common first digits cut off.

    Torch appends the rank with no separator, even to a prefix that ends in a job's number.
    """
    shortest = min(len(digits) for digits in numbers)
    for cut in range(1, shortest):
        if len({digits[:cut] for digits in numbers}) > 1:
            return
        rests = [digits[cut:] for digits in numbers]
        has_no_leading_zero = all(rest == str(int(rest)) for rest in rests)
        if has_no_leading_zero:
            yield [int(rest) for rest in rests]


def _stem(path: Path) -> str:
    return _EXTENSION.sub("", path.name) or path.name


def _name_pattern(path: Path) -> str:
    """Return what the names of one job's dumps have in common."""
    return _NUMBER.sub("", _stem(path))


def _is_dump(path: Path) -> bool:
    """Whether a file begins with a dump's own keys, and not merely as a pickle."""
    head = _head(path) or b""
    return bool(_PICKLED_DUMP.match(head) or _JSON_DUMP.match(head))


def _head(path: Path) -> bytes | None:
    try:
        if not path.is_file():  # Opening torch's dump pipe would block.
            return None
        with path.open("rb", buffering=0) as stream:
            return stream.read(_HEAD_BYTES)
    except OSError as error:
        logger.debug("Cannot read %s: %s", path, error)
        return None
