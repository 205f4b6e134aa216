"""Torch's RPC, whose workers need make no process group, step or batch that would start the probe's thread."""

import sys
from typing import Any

from .patching import Function, harmless, replace
from .reporter import start_answering
from .state import STATE


@harmless
def _note_worker(rpc: Any) -> None:
    """Take the worker's id for its rank, unless a process group has given it one."""
    if STATE.rank is None:
        agent = rpc.api._get_current_rpc_agent()
        STATE.rank = agent.get_worker_info().id
        STATE.world_size = len(agent.get_worker_infos())
        STATE.save()


@harmless
def watch_rpc(torch: Any) -> None:
    rpc = sys.modules.get("torch.distributed.rpc")  # Importing torch 2.13 imports it.

    def joining(original: Function) -> Function:
        def init_rpc(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            _note_worker(rpc)
            start_answering()
            return result

        return init_rpc

    replace(rpc, "init_rpc", joining)
