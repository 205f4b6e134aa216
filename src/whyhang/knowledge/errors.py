"""Whether an error is the rank's own or an echo of another's, by where it was raised as well as by its text."""

import re
from typing import Literal

from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has, is_launcher, name_of, own_stack
from whyhang.model import Error

Role = Literal["launcher", "interrupt", "rendezvous", "wait", "mismatch", "peer", "network", "nccl", "own"]
"""A "peer" has closed the connection. After a "network" error, NCCL's or a teardown's, the peer may well be alive."""


def loose_pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern in which a space stands for any white space or none, as a paste may lose or gain some."""
    return re.compile(text.replace(" ", r"\s{0,9}"))


_AT_THE_STORE = (
    r"store based barrier|clients joined|[Ww]ait timeout|barrier timeout after|Socket Timeout|Timeout waiting for key"
    r"|(?:socket|to connect) has timed out|connect\(\) timed out|Connect timeout \["
)
_IN_A_COLLECTIVE = (
    r"Timed out waiting (?:\d+ms|on barrier)|collective operation timeout|Operation timed out!|NCCL Operation Timed Out"
    r"|monitoredBarrier|timed out in blocking wait|NCCL operation timed out|Work timed out during finalize"
)
_TIMED_OUT = loose_pattern(f"{_AT_THE_STORE}|{_IN_A_COLLECTIVE}|DataLoader timed out after")
_ROLES: dict[Role, re.Pattern[str]] = {
    "rendezvous": loose_pattern(
        rf"{_AT_THE_STORE}|(?:client|server) socket|ncclUniqueId|ddress already in use|^\w*Rendezvous|connectFullMesh"
    ),
    "wait": loose_pattern(f"{_IN_A_COLLECTIVE}|Horovod has been shut"),
    "mismatch": loose_pattern(
        r"mismatch between collectives|op\.preamble|DDP expects same model|appears not to match (?:sizes|strides)"
    ),
    "network": loose_pattern(
        r"remote process exited|ncclRemoteError|was aborted|Application timeout caused pair closure"
    ),
    "peer": loose_pattern(
        r"Connection (?:closed|reset) by|Broken pipe|Read error|Socket (?:unexpectedly )?closed|[Ff]ailed to recv"
        r"|Connection was likely closed|gloo/transport/|^DistNetworkError"
    ),
    "nccl": loose_pattern(
        r"NCCL [Ee]rror|nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalidUsage|^DistBackendError"
    ),
}
_ONLY_TORCH_SAYS = loose_pattern(
    r"(?i:gloo|nccl|c10d|horovod)|^(?:Dist\w*|Rendezvous\w*)Error|clients joined|(?:client|server) socket|monitoredB"
    r"|store based barrier|Timed out waiting \d+ms|collective operation timeout|DataLoader timed out|op\.preamble"
    r"|mismatch between collectives|DDP expects|appears not to match (?:sizes|strides)|finished reduction"
    r"|^RuntimeError: (?:Socket Timeout|Wait timeout|Connection (?:closed|reset) by|Broken pipe|Address already in)"
)
_PASSED_ON = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException",
              "ActorDiedError", "RayActorError", "ActorUnavailableError")  # fmt: skip
_OF_THE_JOBS_DATA = ("torch/_utils.py", "torch/serialization.py", "torch/hub.py")
"""Torch raises a loader worker's error again in the first of these."""
_OF_A_CONNECTION = re.compile(r"Connect|BrokenPipe|EOF|Time[Oo]ut|BrokenBarrier|Empty")
_UNREACHABLE = re.compile(r"(?i)connect|unreachable|no route|resol|timed out|timeout|socket")
_RELAYING = loose_pattern(
    r"Engine core initialization failed|WorkerProc initialization failed|Worker failed with error"
    r"|Engine process failed to start|RPC call to \w+ timed out"
    r"|^\w*(?:EngineDead|EngineGenerate|RayTask|WorkerCrashed)Error"
)
"""The words of vLLM and Ray."""
_NAMING_ITS_WRITER = loose_pattern(
    r"same model across all ranks, but Rank (\d{1,6})|was aborted on rank (\d{1,6})"
    r"|\[(\d{1,6})\] is setting up NCCL"
)


def is_the_users(error: Error) -> bool:
    """A `raise` statement in the job's own code made it."""
    innermost = own_stack(error.stack)[:1]
    return error.explicit and bool(innermost) and package_of(innermost[0].file) is None


def is_torchs(error: Error) -> bool:
    """A download or a child process also times out and loses connections, and those errors are a rank's own."""
    innermost = own_stack(error.stack)[:1]
    package = package_of(innermost[0].file) if innermost else "torch"
    if (error.explicit and package != "torch") or any(has(innermost, file) for file in _OF_THE_JOBS_DATA):
        return False
    in_torch = package == "torch" and error.type in ("RuntimeError", "TimeoutError", "OSError")
    return in_torch or bool(_ONLY_TORCH_SAYS.search(f"{error.type}: {error.message}"))


def role_of(error: Error) -> Role:
    if error.type.endswith(_PASSED_ON) or is_launcher(error.stack):
        return "launcher"
    if error.type == "KeyboardInterrupt" or error.by_signal:
        return "interrupt"
    text = f"{error.type}: {error.message}"
    fitting = [role for role, words in _ROLES.items() if words.search(text)]
    role = fitting[0] if fitting and is_torchs(error) else "own"
    starting = any(name_of(frame) == "init_process_group" for frame in error.stack)
    unreachable = error.type == "DistNetworkError" or (role == "own" and _UNREACHABLE.search(error.message))
    return "rendezvous" if starting and unreachable else role


def role_in_a_log(error: Error) -> Role:
    """A log has the workers' own errors too, so a parent that reports theirs counts as their launcher."""
    waits_for_them = has(error.stack[:3], "device_communicators/shm_broadcast.py")
    return "launcher" if waits_for_them or _RELAYING.search(f"{error.type}: {error.message}") else role_of(error)


def is_echo(error: Error) -> bool:
    """It was raised only because something had gone wrong elsewhere."""
    role = role_of(error)
    return role not in ("own", "mismatch", "nccl") and "already in use" not in error.message


def may_follow_a_death(error: Error) -> bool:
    """Ranks also meet through sockets and queues of their own."""
    return bool(_OF_A_CONNECTION.search(error.type))


def writer_of(message: str) -> str | None:
    """The number within its group of the rank that raised it, where the message gives that."""
    named = _NAMING_ITS_WRITER.search(message)
    return named[named.lastindex or 0] if named else None


def is_time_out(error: Error | None) -> bool:
    """Of a collective, a rendezvous or a loader."""
    return error is not None and bool(_TIMED_OUT.search(error.message)) and is_torchs(error)


def lost_its_parent(error: Error) -> bool:
    """For an error of a loader's or a pool's worker."""
    return has(error.stack, "multiprocessing/connection.py") and bool(_ROLES["peer"].search(error.message))
