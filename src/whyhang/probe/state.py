"""What the probe knows of its process, and the files that it tells the supervisor through."""

import collections
import json
import os
import re
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Deque, Dict, List, Optional, Set, Tuple

from .engine_state import EngineState

Json = Dict[str, Any]
Place = Tuple[str, int, str]
_MAX_STEPS_AHEAD = 1024
"""The most steps that a host can be before its GPU: each step launches a kernel, and CUDA queues about this many."""
_MAX_CHILDREN = 16

FOLDER = os.environ.get("WHYHANG_PROBE_DIR", "")
MAX_FRAMES = 120
NEWEST_KNOWN_TORCH = (2, 16)
_HERE = os.path.dirname(__file__)
_PACKAGES = (
    "torch", "torchvision", "numpy", "lightning", "pytorch_lightning", "accelerate", "transformers", "datasets",
    "deepspeed", "apex", "ray", "grpc", "triton", "flash_attn", "wandb", "cv2", "vllm", "sglang",
)  # fmt: skip


class State:
    def __init__(self) -> None:
        self.failures: Dict[str, str] = {}
        self.unmatched: Dict[str, Tuple[str, str]] = {}
        """The library and the method of each part of an inference engine whose row does not fit."""
        self.has_torch = False
        self.reset()

    def reset(self) -> None:
        """A forked child starts afresh: it is not its parent's rank, and has none of its threads."""
        self.pid = os.getpid()
        self.answering = self.reporting = False
        """The probe's thread answers requests. Once the process is seen to train, it also reports counters."""
        self.trainer = threading.get_ident()
        self.steps = self.batches = self.passes = self.backwards = self.transfers = 0
        self.calls = 0
        """The collectives issued in all groups. It is the clock of a job that makes no steps."""
        self.side_batches: Dict[int, int] = {}
        """The batches that each thread drew beside the one that trains. `batches` leaves them out."""
        self.side_passes = 0
        self.step_times: Deque[float] = collections.deque(maxlen=_MAX_STEPS_AHEAD)
        self.rank: Optional[int] = None
        self.world_size: Optional[int] = None
        self.address: Optional[str] = None
        self.joined = self.lost_count = self.nests_optimizers = False
        self.journal_stop: Optional[Tuple[str, int]] = None
        """Why a journal first stopped, and after how many steps."""
        self.came_at = self.joined_at = 0.0
        self.generation = 0
        self.new_groups: List[List[int]] = []
        self.members: Dict[str, List[int]] = {}
        self.making: Dict[int, float] = {}
        """The wall time at which each thread began to make a group."""
        self.side_records: Dict[Tuple[str, str], Any] = {}
        """The `SideRecord` of each group beside the process's world, by its address and name."""
        self.side_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
        """The same, by the object that the job makes its calls on."""
        self.backends: Set[str] = set()
        self.errors: Dict[Any, Json] = {}
        self.handling: Dict[int, Json] = {}
        """The error that each thread was last seen to handle."""
        self.keys: Dict[int, List[str]] = {}
        """The keys that each thread waits for in a store."""
        self.child_exits: Dict[str, int] = {}
        self.failed_children: Deque[Tuple[int, int, float, Optional[str]]] = collections.deque(maxlen=_MAX_CHILDREN)
        """The pid, status, time and program of each of the last children that were reaped with a status."""
        self.finished_at: Optional[float] = None
        self.devices: List[str] = []
        self.capturing: Set[int] = set()
        self.capture_lock = threading.RLock()
        self.captured_collectives = False
        self.engine = EngineState()
        self.unsaved = False

    def fail(self, part: str, error: BaseException) -> None:
        if part not in self.failures:
            self.failures[part] = f"{type(error).__name__}: {error}"[:200]
            self.unsaved = True

    def note_journal_stop(self, reason: str) -> None:
        if self.journal_stop is None:
            self.journal_stop = (reason, self.steps)
            self.unsaved = True

    def save(self) -> None:
        """Rare events are written at once, because the process may not live to its next tick."""
        if self.pid != os.getpid():  # Python 3.6 has no fork hooks.
            self.reset()
        self.unsaved = False
        names = ("rank", "world_size", "address", "joined", "came_at", "joined_at", "generation", "finished_at")
        facts = {name: getattr(self, name) for name in names}
        facts.update(
            parent=os.getppid(),
            has_torch=self.has_torch,
            has_a_gil=has_a_gil(),
            lost_count=self.lost_count,
            journal_stop=self.journal_stop,
            unknown_torch=is_torch_unknown(),
            devices=self.devices,
            new_groups=list(self.new_groups),
            members=dict(self.members),
            side_groups=[record.describe() for record in list(self.side_records.values())],
            errors=[dict(error) for error in list(self.errors.values())],
            child_exits=dict(self.child_exits),
            failed_children=list(self.failed_children),
            failures=dict(self.failures),
            unmatched=dict(self.unmatched),
            versions=_versions(),
            environment=_settings(),
        )
        write("facts", json.dumps(facts).encode())


STATE = State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=STATE.reset)


def write(kind: str, data: bytes, stem: Optional[str] = None) -> bool:
    """Atomically. A full disk loses evidence and nothing else."""
    path = os.path.join(FOLDER, f"{stem or os.getpid()}.{kind}")
    temporary = f"{path}.{threading.get_ident()}"
    try:
        with open(temporary, "wb") as stream:
            stream.write(data)
        os.replace(temporary, path)
    except OSError as error:
        remove(temporary)
        if error.errno is None:  # Not the system's: the job's alarm handler has raised TimeoutError.
            raise
        return False
    return True


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def place_of(frame: FrameType, line: Optional[int] = None) -> Place:
    return frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name


def frames_from(frame: Optional[FrameType]) -> List[FrameType]:
    """Innermost first, without the probe's own."""
    frames: List[FrameType] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        if not is_ours(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def is_ours(file: str) -> bool:
    return file.startswith(_HERE)


def has_a_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def torch_version() -> Tuple[int, ...]:
    """The major and minor numbers. Empty in a process without torch."""
    version = getattr(sys.modules.get("torch"), "__dict__", {}).get("__version__", "")
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def is_torch_unknown() -> bool:
    return torch_version() > NEWEST_KNOWN_TORCH


def is_switched_on(*names: str) -> bool:
    """Read a variable as torch's `getCvarBool` does. The first name that is set counts."""
    value = next((os.environ[name] for name in names if name in os.environ), "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def _versions() -> Dict[str, str]:
    versions = {"python": "{}.{}.{}".format(*sys.version_info)}
    for name in _PACKAGES:
        version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        if isinstance(version, str):
            versions[name] = str.__str__(version)
    cuda = getattr(sys.modules.get("torch.version"), "cuda", None)
    if cuda:
        versions["cuda"] = str(cuda)
    return versions


def _settings() -> Dict[str, str]:
    """Programs set these after they start, where procfs cannot see it. The supervisor applies the allow-list."""
    prefixes = ("NCCL_", "TORCH_", "PYTORCH_", "GLOO_", "CUDA_", "OMP_", "MASTER_", "TORCHELASTIC_", "LD_PRELOAD")
    return {name: value for name, value in os.environ.copy().items() if name.startswith((*prefixes, "VLLM_EXECUTE"))}
