"""Torch's RPC, whose workers need make no process group, step or batch that would start the probe's thread."""

import sys
from typing import Any

from .patching import Function, harmless, replace
from .reporter import start_answering


@harmless
def watch_rpc(torch: Any) -> None:
    def joining(original: Function) -> Function:
        def init_rpc(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            start_answering()
            return result

        return init_rpc

    # Importing torch 2.13 imports this module. It has no `init_rpc` in a build without RPC.
    replace(sys.modules.get("torch.distributed.rpc"), "init_rpc", joining)
