"""Places in a program, and whose code they are."""

import functools
import re
import sys
from typing import Literal

from whyhang.model.record import Record


class Frame(Record, frozen=True, array_like=True):
    file: str
    line: int
    function: str

    @property
    def basename(self) -> str:
        return self.file.rpartition("/")[2]

    @property
    def place(self) -> str:
        return f"{self.basename}:{self.line}"

    @property
    def package(self) -> str | None:
        """The library this frame is in: "stdlib", "torch" and so on. None for the user's own code."""
        return package_of(self.file)


Stack = tuple[Frame, ...]
"""Innermost frame first."""


class Block(Record, frozen=True):
    """A compound statement. An `else` has the line and text of its `if`; an `except` has its own."""

    kind: Literal["if", "else", "loop", "with", "try", "except"]
    line: int
    end: int
    text: str
    breaks: bool = False
    """For a bypass: it leaves the loop, rather than one turn of it."""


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


FRAMEWORKS = frozenset({
    "torch", "torchvision", "torchmetrics", "torchdata", "lightning", "pytorch_lightning", "lightning_fabric",
    "lightning_utilities", "accelerate", "transformers", "datasets", "deepspeed", "apex", "ray", "tqdm", "numpy",
    "filelock", "wandb", "tensorboard", "tensorboardX", "horovod", "triton",
})  # fmt: skip
_LAUNCHERS = frozenset({"torchrun", "accelerate", "deepspeed"})
_INSTALLED = re.compile(r".*(?:site|dist)-packages/([^/.]+)")
_STDLIB = re.compile(r"/lib(?:64)?/python\d\.\d+t?/|^<frozen |^<string>$")
_TORCH_CHECKOUT = re.compile(r"/torch/(?:distributed|nn|autograd|utils|optim|cuda|_\w+)[/.]")


@functools.lru_cache(maxsize=8192)
def package_of(file: str) -> str | None:
    if "/whyhang/probe/" in file:
        return "whyhang"
    if installed := _INSTALLED.match(file):
        return installed[1]
    if _STDLIB.search(file):
        return "stdlib"
    if _TORCH_CHECKOUT.search(file):
        return "torch"
    folder, _, name = file.rpartition("/")
    if name in _LAUNCHERS and (not folder or folder.endswith("bin")):
        return "torch" if name == "torchrun" else name
    top = file.partition("/")[0].removesuffix(".py")  # py-spy shortens paths to the top-level package.
    if top in FRAMEWORKS:
        return top
    return "stdlib" if top in sys.stdlib_module_names and top not in ("test", "code") else None


def user_frames(stack: Stack) -> Stack:
    """The user's frames; for a project that is itself installed, those outside the well-known libraries."""
    own = tuple(frame for frame in stack if frame.package is None)
    return own or tuple(f for f in stack if f.package not in FRAMEWORKS and f.package not in ("stdlib", "whyhang"))


def user_frame(stack: Stack) -> Frame | None:
    return next(iter(user_frames(stack)), None)
