"""Places in a program, and the source around them."""

from typing import Literal

from whyhang.model.record import Record


class Frame(Record, frozen=True, array_like=True):
    """One frame of a Python stack."""

    file: str
    line: int
    function: str

    @property
    def basename(self) -> str:
        """The file's name without its folder, or "cell" for a cell of a notebook."""
        return "cell" if self.is_in_a_cell else self.file.rpartition("/")[2]

    @property
    def is_in_a_cell(self) -> bool:
        """Whether the code is a notebook's cell, for each of which IPython 7 to 9 makes up a file name."""
        folder = self.file.rpartition("/")[0]
        return "/ipykernel_" in folder or self.file.startswith("<ipython-input-")

    @property
    def place(self) -> str:
        """The file's name and the line, as in `train.py:12`."""
        return f"{self.basename}:{self.line}"


Stack = tuple[Frame, ...]
"""A thread's frames, innermost first."""

HeadForm = Literal["other", "always", "flag", "event_is_set", "event_is_not_set", "endless_iterator", "cut_short"]
"""The shape of a whole condition, or of what a `for` loop iterates over.

- `always`: `True` or `1`.
- `flag`: a name, with or without `not`, or `name := ...`.
- `event_is_set`, `event_is_not_set`: `stop.is_set()` or `stop.wait(...)`, without and with `not`.
- `endless_iterator`: `count`, `cycle` or `repeat` of itertools.
- `cut_short`: the saved text is not a whole head, so the names are only those of its beginning.
"""


class Head(Record, frozen=True):
    """What the syntax tree says of a compound statement, up to its colon.

    It holds identifiers and never a literal, which could be a secret.
    """

    is_while: bool = False
    form: HeadForm = "other"
    names: tuple[str, ...] = ()
    """The variables and keyword arguments, with their attributes: `args.rank`. An f-string is `<f-string>`."""
    attributes: tuple[str, ...] = ()
    """Every name that follows a dot."""
    calls: tuple[str, ...] = ()
    """The functions and methods that it calls, each by the last part of its name."""
    calls_without_arguments: tuple[str, ...] = ()
    """The methods among `calls` that it passes nothing to."""
    quotes_a_rank_variable: bool = False
    """Whether a string in it is the name of an environment variable that holds a rank, such as "LOCAL_RANK"."""
    counter: str | None = None
    """The variable of a `for` loop over a range."""
    jumps: bool = False
    """Whether its body is a bare `break`, `continue` or `return` on the same line."""


Sending = Literal["parts", "messages"]
"""What a loop sends: the parts of an answer, by `yield` or `write`, or messages as on a WebSocket."""
BlockKind = Literal["if", "else", "loop", "with", "try", "except"]


class Block(Record, frozen=True):
    """A compound statement. An `else` has the line and text of its `if`; an `except` has its own.

    The text of a branch or a loop is its whole head, though the source may wrap that over several lines.
    """

    kind: BlockKind
    line: int
    end: int
    text: str
    breaks: bool = False
    """Whether a bypass leaves its loop, rather than one iteration of it."""
    idles: bool = False
    """Whether a loop does nothing but check, log and sleep."""
    trains: bool = False
    """Whether a loop calls `backward`, itself or through a function of its file."""
    sends: Sending | None = None
    handler_line: int | None = None
    """The line of an `except` in a loop, after which the loop goes round again."""
    reads_a_clock: bool = False
    """Whether the condition of an `if` or a `while` depends on the process's own clock."""
    head: Head | None = None
    """The parsed `text` of a branch or a loop, if it was saved. Read it through `knowledge.heads.head_of`."""
    head_end: int | None = None
    """The last line of a head that the source wraps over several."""
    leaving_arm: tuple[int, int] | None = None
    """The first and last line of an arm that ends in `break` or `return`, unless it begins on a line of the head."""


class Snippet(Record, frozen=True):
    """The source around one line, saved so that nobody has to open the file again."""

    file: str
    line: int
    text: str
    blocks: tuple[Block, ...] = ()
    """What encloses the line within its function, innermost first."""
    bypasses: tuple[Block, ...] = ()
    """Earlier branches whose `continue`, `break` or `return` jumps over the line, nearest first."""
    later_breaks: tuple[Block, ...] = ()
    """Branches after the line that `break` out of a loop around it, nearest first."""
    later_jumps: tuple[Block, ...] = ()
    """Branches after the line, in a loop around it, that `return` or `continue`."""
    sends: Sending | None = None
    """What the loop sends whose head the line is."""


class Package(Record, frozen=True):
    """A third-party package that the job's stacks pass through: an installed one, or a checkout."""

    path: str
    """Its top-level folder, or its one file, as the frames spell it."""
    name: str
    """The name by which it is installed, which need not be the one by which it is imported."""
    version: str | None = None
    lines: tuple[Snippet, ...] = ()
    """The text of its lines that are on those stacks."""

    def holds(self, frame: Frame) -> bool:
        return frame.file == self.path or frame.file.startswith(f"{self.path}/")


class LibraryPlace(Record, frozen=True):
    """A line of a third-party package."""

    package: str
    version: str | None
    frame: Frame
    text: str = ""

    @property
    def release(self) -> str:
        """The package with its version, if that is known: "trl 1.12.0"."""
        return f"{self.package} {self.version}" if self.version else self.package
