"""What a thread's native frames say about it. The waits that they show are rows of `waits/native.py`."""

import re
from collections.abc import Sequence

from whyhang.model.waits import NativePattern

NativeStack = Sequence[tuple[str, str]]
"""The function and the library of each frame, innermost first."""

_PLUMBING = re.compile(r"^0x| in (?:libc[.-]|libpthread|libstdc\+\+|ld-|(?:lib)?python)")
"""A frame that has no name, or that belongs to the system's libraries or to the interpreter."""
_IN_CUDA = re.compile(r" in lib(?:cuda|cublas|cudnn|nccl|c10_cuda|torch_cuda|amdhip|hsa-runtime|rccl|torch_hip)")
_IN_TORCH_DISTRIBUTED = re.compile(r"\bc10d::")
_SHARED_BY_ALL = re.compile(
    r"$|libc[.-]|libpthread|librt[.-]|libstdc\+\+|ld-|\[?(?:linux-)?vdso|libffi|_ctypes|libtorch_python"
)
"""Libraries of the system, and glue. A thread that polls is found in these too, so they alone say nothing."""


def matches(stack: NativeStack, pattern: NativePattern) -> bool:
    """Whether a stack fits a pattern. Only the innermost frame that matches `pattern.frame` is considered."""
    frames = [_describe(function, library) for function, library in stack]
    for depth, frame in enumerate(frames):
        if not re.search(pattern.frame, frame):
            continue
        if pattern.is_innermost and not all(_PLUMBING.search(inner) for inner in frames[:depth]):
            return False
        return any(re.search(pattern.outer_frame, outer) for outer in frames[depth:])
    return False


def is_in_cuda(stack: NativeStack) -> bool:
    """Whether the thread is inside CUDA, NCCL or torch's layer over them. The driver's functions have no names."""
    return any(_IN_CUDA.search(_describe(function, library)) for function, library in stack)


def is_in_host_code(stack: NativeStack) -> bool:
    """Whether the frames were read well enough to show code that has nothing to do with a GPU or a collective."""
    if is_in_cuda(stack) or any(_IN_TORCH_DISTRIBUTED.search(function) for function, _ in stack):
        return False
    return any(not _SHARED_BY_ALL.match(library) for _, library in stack)


def innermost_call(stack: NativeStack) -> tuple[str, str] | None:
    """Return the innermost frame that has a name, preferring one that is neither libc's nor the interpreter's."""
    named = [(function, library) for function, library in stack if not function.startswith("0x")]
    for function, library in named:
        if not _PLUMBING.search(_describe(function, library)):
            return function, library
    return named[0] if named else None


def loads_a_library(stack: NativeStack) -> bool:
    """Whether the thread is inside `dlopen`."""
    return any(re.search(r"\bdlopen\b", function) for function, _ in stack)


def _describe(function: str, library: str) -> str:
    return f"{function} in {library}"
