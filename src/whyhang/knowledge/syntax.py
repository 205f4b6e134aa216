"""What the user's source says. It goes by what is called: a variable's name proves nothing, unless it names a rank.

Branches and loops are judged by their parsed heads. The line that a thread is at may be any part of a statement, and
so is judged as text.
"""

import re
from collections.abc import Iterable

from whyhang.knowledge.heads import calls_in, head_of, is_a_rank_word, without_strings
from whyhang.model import Block, Snippet
from whyhang.model.code import Head

_SET_BY_THE_LAUNCH = re.compile(r"__name__|[\w.]*(?:world_size|WORLD_SIZE|is_initialized|is_available)")
_SETTING = re.compile(r"(?:self\.)?(?:args|cfg|config|opt)\.[\w.]+|[A-Z][A-Z_\d]*")
_FILE_FUNCTION = re.compile(r"(?:^|_)(?:l?exists|is_?file|is_?dir|listdir|[ir]?glob|flock|lockf|lock|mkdir)(?:$|_)")
_FILE_IS_TAKEN = frozenset({"O_EXCL", "FileExistsError", "BlockingIOError"})
_CHILD_METHODS = frozenset({"poll", "is_alive"})
_CHILD_ATTRIBUTES = frozenset({"exitcode", "returncode"})
_HANDLE_IS_DONE = "is_completed"
_POLLING_FUNCTION = re.compile(
    r"sleep|print|debug|info|warning|error|time|monotonic|perf_counter|len|min|max|all|any|str|int|join|Path"
    r"|l?exists|is_?file|is_?dir|listdir|i?glob|is_set|is_alive|poll|done|ready|empty|qsize"
)
_LOOP_KEYWORD = re.compile(r"\s*(?:while|for)\b")
_SYNCHRONISING_CALL = re.compile(r"\.(item|cpu|to|tolist|numpy|synchronize|cuda|nonzero|backward|step)\(")
_FORMATTED_STRING = re.compile(r"""(?<!\w)(?:r?f|fr)("[^"]*"|'[^']*')""", re.I)
_FORMATTED_FIELD = re.compile(r"(?<!\{)\{([^{}]*)\}")
_OTHER_BLOCKING_FUNCTION = re.compile(r"sleep|recv\w*|read\w*|send\w*|write|accept|connect|select|poll|input|open")


# Branches.


def _identifiers(head: Head) -> set[str]:
    return {name.partition(".")[0] for name in head.names} | set(head.attributes)


def depends_on_the_rank(block: Block) -> bool:
    """Whether a block's head tests the rank. `os.environ["RANK"]` counts, and `lora_rank` does not."""
    head = head_of(block)
    return head.quotes_a_rank_variable or any(is_a_rank_word(word) for word in _identifiers(head))


def is_alike_on_all_ranks(branch: Block, around: Iterable[Block]) -> bool:
    """Whether a branch tests nothing but how the job was launched, and the counters of loops over a range."""
    return _names_that_may_differ(branch, around) == []


def tests_only_settings(branch: Block, around: Iterable[Block]) -> bool:
    """Whether all that may differ between ranks in a branch is settings, such as `args.x` and constants.

    Most settings are the same on all ranks. But one may have been worked out from the rank.
    """
    names = _names_that_may_differ(branch, around)
    return names is not None and all(_SETTING.fullmatch(name) for name in names)


def tests_only_the_rank(branch: Block) -> bool:
    """Whether a branch tests the rank and otherwise only settings, so that a rank takes it the same way each time."""
    names = _names_that_may_differ(branch, ())
    if names is None or not depends_on_the_rank(branch):
        return False
    return all(_SETTING.fullmatch(name) or is_a_rank_word(name.rpartition(".")[2]) for name in names)


def _names_that_may_differ(branch: Block, around: Iterable[Block]) -> list[str] | None:
    """Return the names in a condition that may differ between ranks, or None for a handler or a head cut short."""
    head = head_of(branch)
    if branch.kind == "except" or head.form == "cut_short":
        return None
    loops = [block for block in around if block.kind == "loop" and not depends_on_the_rank(block)]
    counters = {head_of(loop).counter for loop in loops}
    return [name for name in head.names if name not in counters and not _SET_BY_THE_LAUNCH.fullmatch(name)]


def jumps_on_its_own_line(branch: Block) -> bool:
    """Whether a branch is one line that ends in a bare jump, as `if not step(): break` is."""
    return head_of(branch).jumps


def checks_is_alive(block: Block) -> bool:
    """Whether a block's head asks if a thread or a process is alive."""
    return "is_alive" in head_of(block).calls


def checks_a_child(block: Block) -> bool:
    """Whether a block's head asks if a child process has ended."""
    head = head_of(block)
    if _CHILD_METHODS.intersection(head.calls_without_arguments):
        return True
    return bool(_CHILD_ATTRIBUTES.intersection(head.attributes))


def checks_a_file(block: Block) -> bool:
    """Whether a block's head checks for a file, tries to lock one, or handles the error that one is taken."""
    head = head_of(block)
    if any(_FILE_FUNCTION.search(function) for function in head.calls):
        return True
    return bool(_FILE_IS_TAKEN & _identifiers(head))


def checks_a_handle(block: Block) -> bool:
    """Whether a block's head asks if a collective has finished."""
    return _HANDLE_IS_DONE in head_of(block).calls


# Loops.


def loops_at(source: Snippet) -> list[Block]:
    """Return the loops around a line, innermost first. The line may be the head of one."""
    loops = []
    if _LOOP_KEYWORD.match(source.text):
        loops.append(Block(kind="loop", line=source.line, end=source.line, text=source.text, sends=source.sends))
    loops += [block for block in source.blocks if block.kind == "loop" and block.line != source.line]
    return loops


def breaks_at(source: Snippet) -> list[Block]:
    """Return the branches before and after a line that break out of a loop around it."""
    return [branch for branch in (*source.bypasses, *source.later_breaks) if branch.breaks]


def is_a_while_loop(loop: Block) -> bool:
    """Whether a loop is a `while`, rather than a `for`."""
    return head_of(loop).is_while


def counts_its_iterations(loop: Block) -> bool:
    """Whether a loop is a `while` or runs over a range, rather than over some items."""
    head = head_of(loop)
    return head.is_while or head.counter is not None


def has_a_fixed_length(loop: Block) -> bool:
    """Whether a loop runs over a range that is made of nothing but numbers, settings and the size of the launch."""
    head = head_of(loop)
    names = [name for name in head.names if name not in (head.counter, "range")]
    return head.counter is not None and all(
        _SETTING.fullmatch(name) or _SET_BY_THE_LAUNCH.fullmatch(name) for name in names
    )


def has_no_end_in_sight(loop: Block, exits: Iterable[Block], flags_too: bool) -> bool:
    """Whether a loop runs until it is told to stop. `exits` are the branches that break out of it.

    `while name:` may be such a loop, or may work through a list. `flags_too` says to count it.
    """
    form = head_of(loop).form
    is_open_ended = form in ("always", "event_is_not_set", "endless_iterator") or (flags_too and form == "flag")
    return is_open_ended and all(head_of(branch).form == "event_is_set" for branch in exits)


def is_part_of_polling(function: str) -> bool:
    """Whether a loop may call a function of this name and still do nothing but check, log and sleep."""
    return bool(_POLLING_FUNCTION.fullmatch(function))


# The line that a thread is at.


def awaits_a_unix_signal(line: str) -> bool:
    """Whether a line waits until the process is sent a signal."""
    return not {"pause", "sigwait", "sigwaitinfo"}.isdisjoint(calls_in(line))


def waits_for_ever(line: str) -> bool:
    """Whether a line waits for an event or a future that it has just made, and that so nobody can set."""
    return not {"Event", "Future", "create_future"}.isdisjoint(calls_in(line))


def calls(line: str, name: str) -> bool:
    """Whether a line calls a function or a method of this name."""
    return name in calls_in(line)


def sleeps(line: str) -> bool:
    """Whether a line calls `sleep`."""
    return calls(line, "sleep")


def runs_an_event_loop(line: str) -> bool:
    """Whether a line runs an event loop directly."""
    return calls(line, "run_forever") or calls(line, "run_until_complete")


def takes_from_a_queue(line: str) -> bool:
    """Whether a line calls `get` as on a queue, with no key and no time-out."""
    return ".get()" in line


def names_a_group(line: str) -> bool:
    """Whether a line passes `group=` to a call."""
    return bool(re.search(r"[(,]\s*group\s*=", line))


def synchronises_locally(line: str) -> bool:
    """Whether a line passes `use_local_synchronization` to `new_group`, so that only the members need call it."""
    return "use_local_synchronization" in line


def is_a_with_statement(line: str) -> bool:
    """Whether a line begins a `with` statement."""
    return line.lstrip().startswith("with ")


def synchronises(line: str) -> bool:
    """Whether a line makes a call that waits for the GPU. The fields of an f-string are code too."""
    pieces_of_code = [line]
    for string in _FORMATTED_STRING.findall(line):
        pieces_of_code += _FORMATTED_FIELD.findall(string)
    return any(_SYNCHRONISING_CALL.search(without_strings(code)) for code in pieces_of_code)


def waits_for_a_handle(line: str) -> bool:
    """Whether a line waits for a collective, given that it has no Python frame below it as an Event's wait would."""
    return ".wait()" in line


def polls_a_handle(line: str) -> bool:
    """Whether a line asks if a collective has finished, as a host does that has other work meanwhile."""
    return calls(line, _HANDLE_IS_DONE)


def waits_with_a_limit(line: str) -> bool:
    """Whether a line passes a time-out to `wait` or to `monitored_barrier`."""
    return bool(re.search(r"\.wait\((?!\))|monitored_barrier\(.*timeout", without_strings(line)))


def reads_a_store(line: str) -> bool:
    """Whether a line waits for a key of a store, given that it blocks in native code with no Python frame below it."""
    if not re.search(r"\.(get|wait)\([^)]", without_strings(line)):
        return False
    return not any(_OTHER_BLOCKING_FUNCTION.fullmatch(function) for function in calls_in(line))


def waits_for_keys(line: str) -> bool:
    """Whether a line passes a list to `wait`, as a store's takes."""
    return ".wait([" in without_strings(line)


def receives(line: str) -> bool:
    """Whether a line calls `recv` or one of its variants."""
    return any(function.startswith("recv") for function in calls_in(line))


def prompts(line: str) -> bool:
    """Whether a line reads from standard input."""
    return bool(re.search(r"(?<![\w.])input\(|\bsys\.stdin\.read", without_strings(line)))


def collects_garbage(line: str) -> bool:
    """Whether a line calls `gc.collect`."""
    return bool(re.search(r"(?<![\w.])gc\.collect\(", without_strings(line)))
