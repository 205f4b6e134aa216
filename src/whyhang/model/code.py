"""Places in a program."""

from typing import Literal

from whyhang.model.record import Record


class Frame(Record, frozen=True, array_like=True):
    file: str
    line: int
    function: str

    @property
    def basename(self) -> str:
        return "cell" if self.is_in_a_cell else self.file.rpartition("/")[2]

    @property
    def is_in_a_cell(self) -> bool:
        """Of a notebook. IPython 7 to 9 makes up such a name for each."""
        return "/ipykernel_" in self.file.rpartition("/")[0] or self.file.startswith("<ipython-input-")

    @property
    def place(self) -> str:
        return f"{self.basename}:{self.line}"


Stack = tuple[Frame, ...]
"""Innermost frame first."""


class Block(Record, frozen=True):
    """A compound statement. An `else` has the line and text of its `if`; an `except` has its own.

    The text of a branch or a loop is its whole head, though the source may wrap that over several lines.
    """

    kind: Literal["if", "else", "loop", "with", "try", "except"]
    line: int
    end: int
    text: str
    breaks: bool = False
    """For a bypass: it leaves the loop, rather than one turn of it."""
    idles: bool = False
    """For a loop: it does nothing but look, log and sleep."""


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
