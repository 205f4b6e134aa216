"""What to set next time, so that `attach` can read a job's recorder."""

import re

from whyhang.collect.recorders import pipe
from whyhang.collect.recorders.rank import FIRST_WITH_NCCL2, Rank

_RUN = "Start the job under `whyhang run`"
# Releases of torch.
_FIRST_WITH_PIPE = (2, 3)
_FIRST_ON_BY_DEFAULT = (2, 11)
_FIRST_PYTHON_WITH_REMOTE_EXEC = (3, 14)
_OLD_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"
_SIZE = "TORCH_FR_BUFFER_SIZE"
_ADVISED_ENTRIES = 2000


def next_time(rank: Rank, tried_remote_exec: bool) -> str:
    """Return the remedy for a rank on NCCL that cannot be asked for a dump, or whose recorder is off."""
    if rank.release < _FIRST_WITH_PIPE:
        return f"{_RUN}."
    if rank.blocks_in_waits:
        return f"{_RUN}, without TORCH_NCCL_BLOCKING_WAIT."
    settings = _buffer_settings(rank)
    if rank.release >= FIRST_WITH_NCCL2:
        settings.append("TORCH_WORKER_SERVER_SOCKET to a new path for each rank")
        remedy = (
            f"{_RUN}. Or set {' and '.join(settings)}, and train inside "
            "`with torch.distributed.elastic.control_plane.worker_main():`."
        )
    else:
        settings.append(f"{pipe.VARIABLE}=/tmp/nccl_pipe_")
        remedy = f"{_RUN}, or with {' '.join(settings)}."
    if _has_remote_exec(rank) and not tried_remote_exec:
        remedy += " For now, `whyhang attach --remote-exec` reads the ranks that still run Python."
    return remedy


def _has_remote_exec(rank: Rank) -> bool:
    """Whether the rank's Python has `sys.remote_exec`, going by the folder in which its torch is installed."""
    python = re.search(r"/python3\.(\d+)", rank.torch_folder)
    return python is not None and (3, int(python[1])) >= _FIRST_PYTHON_WITH_REMOTE_EXEC


def _buffer_settings(rank: Rank) -> list[str]:
    """Return the settings that switch the recorder on, where it is off. The pipe heeds only the older name."""
    names = [name for name in (_SIZE, _OLD_SIZE) if rank.environment.get(name) == "0"]
    if rank.release < _FIRST_ON_BY_DEFAULT and _OLD_SIZE not in rank.environment:
        names.append(_OLD_SIZE)
    return [f"{name}={_ADVISED_ENTRIES}" for name in names]
