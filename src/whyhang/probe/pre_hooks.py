"""The hooks that a group calls before each of its operations, whether Python or C++ makes it (from torch 2.14)."""

import weakref
from typing import Any, List, Set, Tuple

from .patching import Function, harmless

_registered: List[Tuple["weakref.ref[Any]", int]] = []
CALLERS: Set[int] = set()
"""The threads that are inside a method of a group, which they have called from Python."""


def add_pre_hook(group: Any, hook_id: int, hook: Function) -> bool:
    """Return False if the group has no hooks. One that is written in Python has the method, but never calls them."""
    if not hasattr(group, "register_pre_hook") or type(group).__module__ != "torch.distributed.distributed_c10d":
        return False
    _registered[:] = [(known, its_id) for known, its_id in _registered if known() is not None]
    group.register_pre_hook(hook_id, hook)
    _registered.append((weakref.ref(group), hook_id))
    return True


def remove_pre_hook(group: Any, hook_id: int) -> None:
    """Take a hook off, unless a thread is in a call: see `remove_pre_hooks`."""
    entry = (weakref.ref(group), hook_id)
    if entry in _registered and not CALLERS:
        _registered.remove(entry)
        group.unregister_pre_hook(hook_id)


@harmless
def remove_pre_hooks() -> None:
    """Take the hooks off at exit: a group that outlives the interpreter could not let go of a Python function.

    They stay while a daemon thread is in a call. It may be waiting for the GIL inside a hook, which torch would free
    under it (`ProcessGroup::unregisterPreHook` takes no lock, torch 2.14).
    """
    while _registered and not CALLERS:
        known, hook_id = _registered.pop()
        group = known()
        if group is not None:
            group.unregister_pre_hook(hook_id)
