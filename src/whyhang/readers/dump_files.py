"""Which files are Flight Recorder dumps, and whose. A dump does not say which rank wrote it; only its name does."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from whyhang.model import InputError
from whyhang.model.ranks import MAX_RANKS

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_KEYS = rb"entries|pg_config|pg_status|nccl_version|comm_lib_version|nccl_comm_state"
_PICKLED_DUMP = re.compile(rb"\x80[\x02-\x05].{0,200}?(?:%s)" % _KEYS, re.DOTALL)
_JSON_DUMP = re.compile(rb'\s*\{\s*(?:"version"\s*:\s*"[\d.]+"\s*,\s*)?"(?:%s)"\s*:' % _KEYS)
_EXTENSION = re.compile(r"\.(?:json|pkl|pickle|dump|bin)$")
_NUMBER = re.compile(r"[0-9]+")
_RANK = re.compile(r"rank[_.-]?([0-9]+)", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)([0-9]+)")


def looks_like_dump(path: Path) -> bool:
    """From its first bytes. Any pickle counts, so that a hostile one is refused and not read as a log."""
    head = _head(path)
    if head is None:
        return False
    if _PICKLE.match(head) or _JSON_DUMP.match(head):
        return True
    # A rank that died while writing leaves nothing to recognise but a name like its neighbours'.
    name = _NUMBERED.fullmatch(_stem(path))
    if not name or not (head == b"\x80" or head[:1] in (b"", b"\0") or (head.startswith(b"{") and len(head) < 40)):
        return False
    near = {0, 1, int(name[2]) + 1, max(int(name[2]) - 1, 0)}
    extension = path.name[name.end() :]
    return any(_is_dump(path.with_name(f"{name[1]}{number}{extension}")) for number in near) or bool(
        re.search("trace|dump", name[1])
    )


def choose_dumps(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The dumps among files and in folders, and the strays: files that are neither dumps nor named like them."""
    files: dict[Path, None] = {}
    for path in paths:
        try:
            files.update(dict.fromkeys(filter(looks_like_dump, sorted(path.iterdir())) if path.is_dir() else [path]))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    # Where a rank wrote both forms, the pickle also has the frames.
    twins = {path.with_name(_stem(path)) for path in files if path.suffix != ".json"}
    wanted = [path for path in files if path.suffix != ".json" or path.with_suffix("") not in twins]
    patterns = {_pattern(path) for path in wanted if _is_dump(path)}
    fits = {path: not patterns or _pattern(path) in patterns for path in wanted}
    return [path for path in wanted if fits[path]], [path for path in wanted if not fits[path]]


def ranks_of(paths: Sequence[Path], world_size: int | None) -> list[int | None]:
    """The first reading of the names that gives every file a rank of its own within the job."""
    readings = list(_readings(paths))
    distinct = [ranks for ranks in readings if len(set(ranks)) == len(ranks) and max(ranks) < MAX_RANKS]
    for ranks in distinct:
        if max(ranks) < (world_size or 2 * len(paths)):
            return list(ranks)
    if distinct:
        return list(distinct[0])
    if len(paths) == 1:
        return [None]
    owners: dict[int, Path] = {}
    for path, rank in zip(paths, readings[0] if readings else (), strict=False):
        if owners.setdefault(rank, path) != path:
            raise InputError(f"{owners[rank]} and {path} are both rank {rank}'s dump: give the dumps of one hang.")
    nameless = next((path for path in paths if not _NUMBER.search(path.name)), paths[0])
    raise InputError(f"Cannot tell which rank wrote {nameless}: end its name with the rank, as torch does.")


def _readings(paths: Sequence[Path]) -> Iterator[list[int]]:
    stems = [_stem(path) for path in paths]
    labelled = [_RANK.findall(stem) for stem in stems]
    numbers = [_NUMBER.findall(stem) for stem in stems]
    if all(labelled):
        yield [int(found[-1]) for found in labelled]
    if all(numbers):
        last = [found[-1] for found in numbers]
        yield list(map(int, last))
        # Torch appends the rank with no separator, even to a prefix that ends in a job's number.
        for cut in range(1, min(map(len, last))):
            if len({digits[:cut] for digits in last}) > 1:
                break
            if all(digits[cut:] == str(int(digits[cut:])) for digits in last):
                yield [int(digits[cut:]) for digits in last]
        for place in range(2, min(map(len, numbers)) + 1):
            yield [int(found[-place]) for found in numbers]
    folders = [_RANK.findall(path.parent.name) for path in paths]
    if all(folders):
        yield [int(found[-1]) for found in folders]


def _stem(path: Path) -> str:
    return _EXTENSION.sub("", path.name) or path.name


def _pattern(path: Path) -> str:
    return _NUMBER.sub("", _stem(path))


def _is_dump(path: Path) -> bool:
    head = _head(path) or b""
    return bool(_PICKLED_DUMP.match(head) or _JSON_DUMP.match(head))


def _head(path: Path) -> bytes | None:
    try:
        if not path.is_file():  # Opening torch's dump pipe would block.
            return None
        with path.open("rb", buffering=0) as stream:
            return stream.read(512)
    except OSError:
        return None
