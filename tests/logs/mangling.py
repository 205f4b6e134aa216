"""What happens to a log between the job and its reader. Each takes a seeded generator and the clean text."""

import codecs
import gzip
import json
import re

from logs.writers import labelled


def _lines(text):
    return text.splitlines(keepends=True)


def prefixes(rng, text):
    labels = ("2025-07-12T09:30:01.123456789Z ", "[2025-07-12 09:30:01] ", "[80746] ", "> ")
    timed = "CANCELLED" in text  # There the times are evidence.
    return labelled("".join(rng.sample(labels[2 * timed :], rng.randint(1, 2))), text)


def colours(rng, text):
    escape = rng.choice(("\x1b", "\\u001b", "^[", ""))
    return re.sub(r"\S+", lambda word: f"{escape}[1;31m{word[0]}{escape}[0m" if rng.random() < 0.2 else word[0], text)


def progress_bars(rng, text):
    bar = "\rMap:  41%|████      | 41/100 [00:07<00:10,  5.80 examples/s]"
    starts = re.compile(r"\[rank|\[[EW][ \d]|Traceback|gpu-a:|srun: |slurmstepd")
    return "".join(bar * rng.randint(0, 2) * bool(starts.match(line)) + line for line in _lines(text))


def interleaved_ranks(rng, text):
    """Neighbouring lines of different ranks change places, and some lose the break between them."""
    lines = _lines(text)
    for at in (rng.randrange(len(lines)) for _ in range(3 * len(lines))):
        pair = [re.match(r"\[rank(\d+)\]:(.)", line) for line in lines[at : at + 2]]
        if len(pair) == 2 and all(pair) and pair[0][1] != pair[1][1] and pair[0][2] == pair[1][2]:
            lines[at], lines[at + 1] = lines[at + 1], lines[at]
    return re.sub(r"\n(?=\[rank)", lambda _: "\n" * (rng.random() < 0.7), "".join(lines))


def hard_wraps(rng, text):
    width = rng.choice((80, 100, 120, 137))
    rows = [line[at : at + width] for line in text.splitlines() for at in range(0, len(line) or 1, width)]
    return "".join(f"{row}\n" for row in rows)


def padded_wraps(rng, text):
    rows = hard_wraps(rng, text).splitlines()
    return "".join(f"{row:{max(map(len, rows))}}\n" for row in rows)


def lost_breaks(rng, text):
    return " ".join(text.split()) if rng.random() < 0.5 else text.replace("\n", " ")


def markdown(rng, text):
    return rng.choice((f"It hangs:\n\n```text\n{text}```\nAny idea?\n", labelled("> ", text), f"`{text.strip()}`"))


def notebook(_, text):
    return "".join(f"    {json.dumps(line, ensure_ascii=False)},\n" for line in _lines(text))


def windows(rng, text):
    mark, encoding = rng.choice(
        [
            (b"", "utf-8"),
            (codecs.BOM_UTF8, "utf-8"),
            (codecs.BOM_UTF16_LE, "utf-16-le"),
            (codecs.BOM_UTF16_BE, "utf-16-be"),
            (b"", "utf-16-le"),
        ]
    )
    return mark + text.replace("\n", "\r\n").encode(encoding)


def stray_bytes(rng, text):
    words = text.encode().split(b" ")
    return b" ".join(word + rng.choice((b"\0", b"\xff", b"\x08", b"\xc3")) * (rng.random() < 0.05) for word in words)


def packed(rng, text):
    cut = rng.randrange(len(text))
    return gzip.compress(text[:cut].encode()) + gzip.compress(text[cut:].encode())


MANGLINGS = (
    prefixes,
    colours,
    progress_bars,
    interleaved_ranks,
    hard_wraps,
    padded_wraps,
    lost_breaks,
    markdown,
    notebook,
    windows,
    stray_bytes,
    packed,
)
