"""The names of `torch.distributed`'s collectives and transfers, and how its backends spell them."""

OPERATIONS = (
    "barrier",
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
"""Every operation, by the name of its function in `torch.distributed`.

A name comes before those that it contains. `barrier` is first because NCCL's is titled "all_reduce_barrier".
"""

RECEIVING = frozenset({"broadcast", "scatter", "recv"})
"""The operations in which a rank may only wait to be sent something."""

_BY_BARE_NAME = {operation.replace("_", ""): operation for operation in OPERATIONS}


def _bare(name: str) -> str:
    return name.replace("_", "").lower()


def operation_named(name: str) -> str | None:
    """Return the operation that has this name in any spelling: `AllGather` and `ALLGATHER` are `all_gather`."""
    return _BY_BARE_NAME.get(_bare(name))


def operation_within(title: str) -> str | None:
    """Return the operation whose name is part of a longer title, such as `_all_gather_base`."""
    bare_title = _bare(title)
    for bare_name, operation in _BY_BARE_NAME.items():
        if bare_name in bare_title:
            return operation
    return None
