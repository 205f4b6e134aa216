"""The summary line: one node's evidence in its log, for clusters without a shared folder.

It is made of words of 512 bytes, each of which says where it belongs. Slurm cuts a line every 1,024 bytes and Docker
every 16,384, and may put labels or another node's output in between, but those cuts fall between words.
"""

import base64
import binascii
import contextlib
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator

from whyhang.cluster.packing import inflate, pack
from whyhang.model import Evidence, Gap, InputError
from whyhang.model.storage import decode

FORMAT = 1
MAX_LINE_BYTES = 8192
_MARK = "whyhang-summary/"
_WORD_BYTES = 512
_DATA_BYTES = _WORD_BYTES - len(f"{_MARK}{FORMAT}:00000000:000/000:. ")
_WORD = re.compile(rb"whyhang-summary/(\d{1,4}):(?:([0-9a-f]{8}):(\d{3})/(\d{3}):([\w=-]{1,512})\.)?")
_REPORT = re.compile(rb"whyhang: (?:HUNG|SLOW|FAILED|CANNOT TELL|No hang)")
_POINTER = re.compile(rb"Evidence: [^\n]{0,4096}?/(\w[\w.:@+=-]{0,127}) \(node (\w[\w.-]{0,127})\)")
_MAX_POINTERS = 4096
_MAX_WORDS = 999
_MAX_WORDS_KEPT = 200_000
_MAX_UNPACKED, _MAX_UNPACKED_IN_ALL = 16 << 20, 512 << 20


def summary_line(evidence: Evidence, limit: int = MAX_LINE_BYTES, whole: bool = False) -> str:
    """With `whole`, nothing is left out if all of it fits."""
    from whyhang.cluster.trimming import smaller_versions

    room = min(limit // _WORD_BYTES, _MAX_WORDS) * _DATA_BYTES
    for version in itertools.chain([evidence] * whole, smaller_versions(evidence)):
        if len(text := base64.urlsafe_b64encode(pack(version)).decode()) <= room:
            break
    parts = [text[start : start + _DATA_BYTES] for start in range(0, len(text), _DATA_BYTES)]
    head = f"{_MARK}{FORMAT}:{zlib.crc32(text.encode()):08x}"
    return " ".join(f"{head}:{number:03}/{len(parts):03}:{part}." for number, part in enumerate(parts, 1))


class Summaries:
    """Picks the words out of a log as it is read, and notes what else whyhang has written there."""

    def __init__(self) -> None:
        self._lines: dict[tuple[bytes, int], dict[int, bytes]] = {}
        self._words = 0
        self._later_format = 0
        self.has_a_report = False
        self.pointers: set[tuple[str, str]] = set()
        """The name of a run, and of a node that saved its evidence there."""

    def tap(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Blocks end where a line does. They are passed on without the words."""
        for block in blocks:
            if b"whyhang: " in block:
                self.has_a_report |= bool(_REPORT.search(block))
            if self.has_a_report and len(self.pointers) < _MAX_POINTERS:
                self.pointers.update((run.decode(), node.decode()) for run, node in _POINTER.findall(block))
            yield _WORD.sub(self._keep, block) if _MARK.encode() in block else block

    def _keep(self, word: re.Match[bytes]) -> bytes:
        if int(word[1]) > FORMAT:
            self._later_format = int(word[1])
        elif word[2]:
            self._lines.setdefault((word[2], int(word[4])), {})[int(word[3])] = word[5]
            self._words += 1
            while self._words > _MAX_WORDS_KEPT and self._lines:
                self._words -= len(self._lines.pop(next(iter(self._lines))))
        return b""

    def read(self) -> tuple[list[Evidence], list[Gap]]:
        """In the order in which they were printed, and what could not be read."""
        found, budget = [], _MAX_UNPACKED_IN_ALL
        for (check, count), parts in reversed(self._lines.items()):
            text = b"".join(parts.get(number, b"") for number in range(1, count + 1))
            if budget > 0 and zlib.crc32(text) == int(check, 16):
                budget -= _MAX_UNPACKED
                with contextlib.suppress(InputError, binascii.Error):
                    plain = inflate(base64.urlsafe_b64decode(text), "a summary line", _MAX_UNPACKED)
                    budget += _MAX_UNPACKED - len(plain)
                    found.append(decode(plain, "a summary line"))
        gaps = []
        if lost := len(self._lines) - len(found):
            gaps.append(
                Gap(f"{lost} of whyhang's summary lines", "cut or damaged", "Pass the logs as they were written.")
            )
        if self._later_format:
            gaps.append(Gap("whyhang's summary lines", f"they have format {self._later_format}", "Upgrade whyhang."))
        return found[::-1], gaps
