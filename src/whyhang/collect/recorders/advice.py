"""What to set next time, so that `attach` can read a job's recorder."""

import re

from whyhang.collect.recorders import pipe
from whyhang.collect.recorders.rank import FIRST_WITH_NCCL2, Rank

_RUN = "Start the job under `whyhang run`"
_FIRST_WITH_PIPE = (2, 3)
_FIRST_ON_BY_DEFAULT = (2, 11)
_FIRST_WITH_REMOTE_EXEC = 14
_OLD_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"
_SIZE = "TORCH_FR_BUFFER_SIZE"


def next_time(rank: Rank, tried_remote_exec: bool) -> str:
    """For a rank on NCCL that has no way in, or whose recorder is off."""
    if rank.release < _FIRST_WITH_PIPE:
        return f"{_RUN}."
    if rank.blocks_in_waits:
        return f"{_RUN}, without TORCH_NCCL_BLOCKING_WAIT."
    settings = _sizes(rank)
    if rank.release >= FIRST_WITH_NCCL2:
        settings.append("TORCH_WORKER_SERVER_SOCKET to a new path for each rank")
        remedy = (
            f"{_RUN}. Or set {' and '.join(settings)}, and train inside "
            "`with torch.distributed.elastic.control_plane.worker_main():`."
        )
    else:
        settings.append(f"{pipe.VARIABLE}=/tmp/nccl_pipe_")
        remedy = f"{_RUN}, or with {' '.join(settings)}."
    python = re.search(r"/python3\.(\d+)", rank.torch_folder)
    if python and int(python[1]) >= _FIRST_WITH_REMOTE_EXEC and not tried_remote_exec:
        remedy += " For now, `whyhang attach --remote-exec` reads the ranks that still run Python."
    return remedy


def _sizes(rank: Rank) -> list[str]:
    """The settings that switch the recorder on, where it is off. The pipe heeds only the older name."""
    names = [name for name in (_SIZE, _OLD_SIZE) if rank.environment.get(name) == "0"]
    if rank.release < _FIRST_ON_BY_DEFAULT and _OLD_SIZE not in rank.environment:
        names.append(_OLD_SIZE)
    return [f"{name}=2000" for name in names]
