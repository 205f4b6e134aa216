"""A Ray worker's environment. It learns its rank after it starts, and writes its title over what procfs shows."""

import contextlib
import functools
import mmap
import os
import struct

from whyhang.collect import procfs
from whyhang.model.text import as_text

_DYNSYM = 11
_POSITION_INDEPENDENT = 3
_MAX_VARIABLES = 4096
_MAX_BYTES = 1024


def is_ray_worker(pid: int) -> bool:
    return procfs.read(f"/proc/{pid}/cmdline").startswith("ray::")


def environment(pid: int) -> dict[str, str]:
    """Of any process. Reading a worker's takes the same right as reading its stacks."""
    if is_ray_worker(pid):
        return present_environment(pid) or procfs.environment(pid)
    return procfs.environment(pid)


def present_environment(pid: int) -> dict[str, str]:
    """With what the process has set since it started. Empty if its memory cannot be read."""
    with contextlib.suppress(OSError, ValueError, OverflowError, IndexError, struct.error):
        return _from_memory(pid)
    return {}


def _from_memory(pid: int) -> dict[str, str]:
    address, found = _address_of_environ(pid), {}
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:

        def pointer_at(place: int) -> int:
            return int(struct.unpack("<Q", os.pread(memory.fileno(), 8, place))[0])

        table = pointer_at(address)
        for index in range(_MAX_VARIABLES):
            if not (entry := pointer_at(table + 8 * index)):
                break
            name, _, value = os.pread(memory.fileno(), _MAX_BYTES, entry).partition(b"\0")[0].partition(b"=")
            found[as_text(name)] = as_text(value)
    return found


def _address_of_environ(pid: int) -> int:
    """The variable is libc's, unless the program has a copy of its own, which then is the one in use."""
    bases: dict[str, int] = {}
    for line in procfs.read(f"/proc/{pid}/maps").splitlines():
        if (fields := line.split(maxsplit=5))[5:]:
            bases.setdefault(fields[5], int(fields[0].partition("-")[0], 16))
    libraries = [path for path in bases if os.path.basename(path).startswith(("libc.so", "libc-", "ld-musl"))]
    for path in (procfs.link(f"/proc/{pid}/exe"), *libraries):
        if path in bases and (symbol := _find_environ(f"/proc/{pid}/root{path}")):
            return symbol[0] + bases[path] * symbol[1]
    raise ValueError("no symbol for the environment")


@functools.lru_cache(maxsize=64)
def _find_environ(path: str) -> tuple[int, bool] | None:
    """In a 64-bit, little-endian ELF file: its value, and whether that counts from where the file is loaded."""
    with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        if elf[:6] != b"\x7fELF\x02\x01":
            return None
        kind, start, size, count = struct.unpack_from("<16xH22xQ10xHH", elf)
        sections = [struct.unpack_from("<4xI16xQQI", elf, start + size * index) for index in range(count)]
        for _, offset, length, link in (section for section in sections if section[0] == _DYNSYM):
            names = sections[link][1]
            for name, section, value in struct.iter_unpack("<I2xHQ8x", elf[offset : offset + length]):
                if section and elf[names + name : names + name + 10].startswith((b"environ\0", b"__environ\0")):
                    return value, kind == _POSITION_INDEPENDENT
    return None
