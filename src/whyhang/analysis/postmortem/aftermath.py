"""What `Graph.origins` still imports. Nothing calls it."""

from typing import Any


def origins(*_: object, is_over: bool) -> list[Any]:
    raise NotImplementedError
