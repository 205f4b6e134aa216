"""What a stack says of an import that is under way."""

import re
from typing import NamedTuple

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import is_import_machinery, own_stack
from whyhang.model import Frame, Stack

_INSTALLED_MODULE = re.compile(r".*-packages/(?P<path>[\w/]+?)(?:/__init__)?\.py")


class Import(NamedTuple):
    module: str | None
    """The third-party module that was asked for, once its code has begun to run."""
    at: Frame | None
    """The user's line that led to it."""


def import_in(stack: Stack) -> Import | None:
    """Return the import that the user's innermost line waits for, if it does.

    The top level of the user's own module is not one, since many scripts do all their work there.
    """
    called: list[Frame] = []
    at = None
    for frame in own_stack(stack):
        if package_of(frame.file) is None:
            at = frame
            break
        called.append(frame)
    if not any(map(is_import_machinery, called)):
        return None
    for frame in reversed(called):
        if package_of(frame.file) != "stdlib" and _is_imported(frame, called):
            return Import(_module_of(frame), at)
    return Import(None, at)


def _module_of(frame: Frame) -> str | None:
    installed = _INSTALLED_MODULE.fullmatch(frame.file)
    return installed["path"].replace("/", ".") if installed else package_of(frame.file)


def _is_imported(frame: Frame, stack: list[Frame]) -> bool:
    """Whether a frame is the top level of a module that is being imported, and not of the program itself."""
    return frame.function == "<module>" and any(map(is_import_machinery, stack[stack.index(frame) :]))
