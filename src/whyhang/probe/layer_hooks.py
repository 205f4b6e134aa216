"""The hooks on the collectives that each layer of a model makes. They are off while a worker serves.

Even to count those calls would cost a small model about 1% of its tokens. A wait in one is known by its frames.
The hooks are back for any call that is no part of a step.

vLLM 0.32 drops the guards of a model that it has compiled, so the change makes it compile nothing anew.
"""

from typing import List, NamedTuple

from .engine_rows import switch_off
from .engine_table import Row
from .patching import Function, harmless, swap
from .state import STATE


class _Hook(NamedTuple):
    row: Row
    owner: type
    name: str
    original: Function
    wrapper: Function


_hooks: List[_Hook] = []
_taken_off: List[_Hook] = []


def add_layer_hook(row: Row, owner: type, name: str, original: Function, wrapper: Function) -> None:
    _hooks.append(_Hook(row, owner, name, original, wrapper))


@harmless
def take_layer_hooks_off() -> None:
    for hook in _hooks:
        is_needed = hook.row.serves_side_groups and STATE.side_records  # Another thread may be taking weights.
        if not is_needed and swap(hook.owner, hook.name, hook.wrapper, hook.original):
            _taken_off.append(hook)


@harmless
def put_layer_hooks_back() -> None:
    while _taken_off:
        hook = _taken_off.pop()
        if not swap(hook.owner, hook.name, hook.original, hook.wrapper):
            switch_off(hook.row)  # This rank would count fewer calls than its peers.
