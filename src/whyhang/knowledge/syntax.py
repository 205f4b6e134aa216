"""What a line of the user's source says. It goes by what is called: a variable's name proves nothing."""

import keyword
import re
from collections.abc import Iterable

from whyhang.model import Block, Snippet

_NO_CODE = re.compile(r""""[^"]*"|'[^']*'|#.*""")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*")
_CALL = re.compile(r"(\w+)\s*\(")
_RANK = re.compile(
    r"(?:(?:get|is|my|this|own|cur|current|local|global|world|node|group|dist|ddp|dp|tp|pp|parallel|data|model|tensor"
    r"|pipeline|proc|process|worker|gpu|device|slurm|main|master)_?)*(?:rank(?:_?(?:id|zero|0))?|procid|process_index)"
    r"|(?:is_|on_)?(?:local_|global_|world_)?(?:main_process|(?:process_)?zero|master(?:_process)?|leader|chief)"
    r"|is_main\w*|is_primary",
    re.I,
)
_OF_THE_LAUNCH = re.compile(r"__name__|[\w.]*(?:world_size|WORLD_SIZE|is_initialized|is_available)")
_SETTING = re.compile(r"(?:self\.)?(?:args|cfg|config|opt)\.[\w.]+|[A-Z][A-Z_\d]*")
_COUNTER = re.compile(r"for (\w+) in (?:\w+\()?t?range\(")
_SYNCHRONISES = re.compile(r"\.(item|cpu|to|tolist|numpy|synchronize|cuda|nonzero|backward|step)\(")
_FORMATTED_STRING = re.compile(r"""(?<!\w)(?:r?f|fr)("[^"]*"|'[^']*')""", re.I)
_FORMATTED_FIELD = re.compile(r"(?<!\{)\{([^{}]*)\}")
_ON_A_FILE = re.compile(r"(?:^|_)(?:l?exists|is_?file|is_?dir|listdir|[ir]?glob|flock|lockf|lock|mkdir)(?:$|_)")
_FILE_IS_TAKEN = re.compile(r"\b(?:O_EXCL|FileExistsError|BlockingIOError)\b")
_OTHER_WAITS = re.compile(r"sleep|recv\w*|read\w*|send\w*|write|accept|connect|select|poll|input|open")
_POLLING = re.compile(
    r"sleep|print|debug|info|warning|error|time|monotonic|perf_counter|len|min|max|all|any|str|int|join|Path"
    r"|l?exists|is_?file|is_?dir|listdir|i?glob|is_set|is_alive|poll|done|ready|empty|qsize"
)
_STOP_EVENT = r"[\w.]+\.(?:is_set|wait)\([^()]*\)"
_ENDLESS_ITERATOR = r"(?:(?:enumerate|tqdm)\()?(?:itertools\.)?(?:count|cycle|repeat)\("
_ENDLESS = re.compile(rf"\s*(?:while (?:True|1|not {_STOP_EVENT})|for .* in {_ENDLESS_ITERATOR}.*)\s*:")
_ON_A_FLAG = re.compile(r"\s*while (?:not )?[\w.]+\s*:")
_ON_A_STOP_EVENT = re.compile(rf"\s*if {_STOP_EVENT}\s*:")


def _code(line: str) -> str:
    return _NO_CODE.sub('""', line)


def calls(line: str, name: str) -> bool:
    return name in _CALL.findall(_code(line))


def tests_the_rank(line: str) -> bool:
    """`os.environ["RANK"]` counts, and `lora_rank` does not."""
    words = [*re.findall(r"\w+", _code(line)), *re.findall(r"""["']([A-Z_]+)["']""", line.partition("#")[0])]
    return any(_RANK.fullmatch(word.strip("_")) and word != "zero" for word in words)


def is_alike_on_all_ranks(branch: Block, around: Iterable[Block]) -> bool:
    """It tests nothing but how the job was launched, and the counters of loops over a range."""
    names = _names_that_may_differ(branch, around)
    return names is not None and not names


def tests_only_settings(branch: Block, around: Iterable[Block]) -> bool:
    """Most settings are the same on all ranks. But one may have been worked out from the rank."""
    names = _names_that_may_differ(branch, around)
    return names is not None and all(map(_SETTING.fullmatch, names))


def _names_that_may_differ(branch: Block, around: Iterable[Block]) -> list[str] | None:
    """None for a handler, and for a condition that was cut short."""
    condition, colon, _ = _code(branch.text).rpartition(":")
    if branch.kind == "except" or not colon:
        return None
    loops = (block.text for block in around if block.kind == "loop" and not tests_the_rank(block.text))
    counters = {name for text in loops for name in _COUNTER.findall(text)}
    names = [name for name in _NAME.findall(condition) if not keyword.iskeyword(name) and name not in counters]
    return [name for name in names if not _OF_THE_LAUNCH.fullmatch(name)]


def synchronises(line: str) -> bool:
    """Whether the line makes a call that waits for the GPU. The fields of an f-string are code too."""
    fields = [field for text in _FORMATTED_STRING.findall(line) for field in _FORMATTED_FIELD.findall(text)]
    return any(_SYNCHRONISES.search(_code(code)) for code in (line, *fields))


def polls_a_file(line: str) -> bool:
    return any(map(_ON_A_FILE.search, _CALL.findall(_code(line)))) or bool(_FILE_IS_TAKEN.search(_code(line)))


def is_part_of_polling(function: str) -> bool:
    return bool(_POLLING.fullmatch(function))


def loops_at(source: Snippet) -> list[Block]:
    """Innermost first. The line may be the head of one."""
    head = [Block("loop", source.line, source.line, source.text)] * bool(re.match(r"\s*(?:while|for)\b", source.text))
    return [*head, *(block for block in source.blocks if block.kind == "loop" and block.line != source.line)]


def has_no_end_in_sight(loop: Block, exits: Iterable[Block], flags_too: bool) -> bool:
    """It runs until it is told to stop. `while name:` may be that, or may work through a list."""
    is_open = _ENDLESS.match(loop.text) or (flags_too and _ON_A_FLAG.match(loop.text))
    return bool(is_open) and all(_ON_A_STOP_EVENT.match(branch.text) for branch in exits)


def polls_a_child(line: str) -> bool:
    return bool(re.search(r"\.(?:poll\(\)|is_alive\(\)|exitcode\b|returncode\b)", _code(line)))


def waits_for_a_handle(line: str) -> bool:
    """For a line with no Python frame below it, as an Event or a process would have."""
    return bool(re.search(r"\.wait\(\)", line))


def polls_a_handle(line: str) -> bool:
    """Whether it asks if a collective has finished, which is how a host waits for one and does something meanwhile."""
    return calls(line, "is_completed")


def waits_with_a_limit(line: str) -> bool:
    return bool(re.search(r"\.wait\((?!\))|monitored_barrier\(.*timeout", _code(line)))


def reads_a_store(line: str) -> bool:
    """For a line that blocks in native code, with no Python frame below it."""
    code = _code(line)
    return bool(re.search(r"\.(get|wait)\([^)]", code)) and not any(map(_OTHER_WAITS.fullmatch, _CALL.findall(code)))


def waits_for_keys(line: str) -> bool:
    return bool(re.search(r"\.wait\(\[", _code(line)))


def receives(line: str) -> bool:
    return any(name.startswith("recv") for name in _CALL.findall(_code(line)))


def prompts(line: str) -> bool:
    return bool(re.search(r"(?<![\w.])input\(|\bsys\.stdin\.read", _code(line)))


def collects_garbage(line: str) -> bool:
    return bool(re.search(r"(?<![\w.])gc\.collect\(", _code(line)))


def sleeps(line: str) -> bool:
    return calls(line, "sleep")


def runs_an_event_loop(line: str) -> bool:
    return calls(line, "run_forever") or calls(line, "run_until_complete")


def takes_from_a_queue(line: str) -> bool:
    return ".get()" in line


def names_a_group(line: str) -> bool:
    return bool(re.search(r"[(,]\s*group\s*=", line))


def is_a_with_statement(line: str) -> bool:
    return line.lstrip().startswith("with ")


def is_a_while_loop(loop: Block) -> bool:
    return loop.text.split()[0] == "while"


def jumps_on_its_own_line(branch: Block) -> bool:
    return bool(re.search(r":\s*(break|continue|return)\s*(#.*)?$", branch.text))


def depends_on_the_rank(block: Block) -> bool:
    return tests_the_rank(block.text)


def checks_is_alive(block: Block) -> bool:
    return calls(block.text, "is_alive")


def checks_a_child(block: Block) -> bool:
    return polls_a_child(block.text)


def checks_a_file(block: Block) -> bool:
    return polls_a_file(block.text)
