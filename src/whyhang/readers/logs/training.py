"""The job's own lines: progress, its end, and errors that it caught."""

import re
from collections.abc import Iterator

from whyhang.knowledge.reasons import CUDA_ERROR, LOADER_DIED
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_TAIL_CHARACTERS = 40_000
_OF_A_PART = re.compile(
    r"(?i)(?:epoch|step|stage|fold)\W{0,3}\d{1,9}(?:/\d{1,9})?\W{0,4}(?:train|finished|done)[^:]{0,30}$"
)


class Progress(LogParser):
    """It has no cues: it reads the end of a log, and the neighbourhood of whatever else is worth reading."""

    rules = (
        rule("progress", r"""(?:loss|Loss)['"]? [:=]? (?P<loss>\d{1,9}\.\d{1,20})"""),
        rule(
            "progress",
            r"(?<![\w-])(?:[Ss]tep|global_step|[Ii]ter(?:ation)?|[Bb]atch)[:=\s]\s{0,9}[\[(]?<step>(?:/\s{0,9}<steps>)?"
            r"(?![\d.]\d)",
        ),
        rule("progress", r"(?<![\w-])[Ee]poch[:=\s]?\s{0,9}[\[(]?(?P<epoch>\d{1,6})(?:/<epochs>)?"),
        rule("bar", r"\| <done>/<total> \[(?P<elapsed>\d{1,3}(?::\d\d){1,2})<"),
        rule(
            "finished",
            r"(?i:(?:training|fine-?tuning|train|job|run)\s(?:has\s|is\s|was\s)?(?:successfully\s)?"
            r"(?:completed?|finished|done|ended)\b(?![\s:]{1,3}(?:for\s)?(?:epoch|step))"
            r"|(?:finished|done|completed|end\sof)\s(?:with\s)?training\b(?!\s(?:for\s|of\s)?(?:epoch|step))"
            r"|(?:total\s)?training\stime:?\s\d|all\sdone\b|\bepochs\scompleted\sin"
            r"|sav(?:ed|ing)\s(?:the\s)?final\s(?:model|checkpoint)|final\s(?:model|checkpoint)\s(?:is\s)?saved"
            r"|done\straining|exited\swith\s(?:exit\s)?code\s0\b)"
            r"|train_runtime|`Trainer\.fit` stopped|after training is done|Avg bus bandwidth|busbw: \d"
            r"|(?m:^(?:Done|Finished)[.!]{0,3}$)",
        ),
        rule(
            "done",
            r"(?:[Cc]ompleted?|[Ff]inished|[Dd]one|[Ss]aved to|Processed prompts: 100)\b"
            r"(?<!last.completed)(?<!not.complete)",
        ),
    )

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        """Only the latest progress matters, so look further back only while there is none."""
        stop = passage.end
        while stop > 0:
            start = max(0, stop - _TAIL_CHARACTERS)
            found = list(passage.find(self.rules, start, stop))
            found = [s for s in found if s.kind != "finished" or not _OF_A_PART.search(passage.around(s, 80, 0)[0])]
            for seen in found:
                if seen.kind == "bar" and re.search("(?i)train|epoch|loss", seen.quote.text):
                    seen.kind = "progress"
            yield from found
            stop = 0 if any(seen.kind != "done" for seen in found) else start


class Complaints(LogParser):
    cues = ("out of memory", "CUDA error", "HIP error", "DataLoader worker", "timed out", "across cluster",
            "PyTorch extensions root", "in atexit", "NOT been destroyed", "before program exit",
            "shutting down client", "failed with OOM")  # fmt: skip
    rules = (
        rule("out_of_memory", r"(?P<message>(?:CUDA|HIP) (?:error: )?out of memory|[Rr]an out of memory)"),
        rule(
            "allocation_failed",
            r"memory (?:allocation|mapping) failed with OOM on device \d{1,3} while trying to (?:allocate|map) <bytes>",
        ),
        rule("cuda_error", rf"(?P<message>{CUDA_ERROR})"),
        rule("loader_died", rf"(?P<message>{LOADER_DIED}[^\n]{{0,200}})"),
        rule("loader_timeout", r"(?P<message>DataLoader timed out after)"),
        rule(
            "exiting",
            r"Exception ignored in atexit|process group has NOT been destroyed|not called before program exit"
            r"|died unexpectedly, shutting down client",
        ),
        rule("folded", r"\[repeated \d{1,9}x across cluster\]"),
        rule("extensions_root", r"Using (?P<folder>\S{1,300}) as PyTorch extensions root"),
    )
