"""Which GPUs a process uses, and whether its host gets past its waits for them.

The probe's thread asks CUDA nothing. Even `memory_stats` would wait, holding the GIL, for a mutex that the allocator
keeps while `cudaFree` waits for the device (torch 2.4 to 2.14).
"""

import ctypes
import sys
import threading
from typing import Any, Optional

from .patching import harmless
from .state import STATE

_SEMAPHORE_BYTES = 64


def _cuda() -> Any:
    """None until the job has started CUDA itself."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "_initialized", False) else None


@harmless
def note_devices() -> None:
    """Note the GPUs' UUIDs, on a thread of the job's. In a container, NVML's pids do not show which GPU is whose."""
    cuda = _cuda()
    has_context = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    if cuda is None or has_context is None or STATE.capturing:
        return
    used = (cuda.get_device_properties(index) for index in range(cuda.device_count()) if has_context(index))
    uuids = [str(device.uuid) for device in used if hasattr(device, "uuid")]  # From torch 2.5.
    if uuids != STATE.devices:
        STATE.devices = uuids
        STATE.unsaved = True


class Resumptions:
    """Counts the times that the main thread was found to have run any Python since it was last asked.

    A loop of kernels and `.item()` is on one line whenever it is seen, like a host that waits for ever. The interpreter
    runs a pending call between two instructions, and this one is a C function, so no signal is lost in it.
    """

    def __init__(self) -> None:
        self._semaphore: Optional[ctypes.c_void_p] = None
        self._asked = 0

    def count(self) -> Optional[int]:
        if _cuda() is None or STATE.trainer != threading.main_thread().ident:
            return None
        libc = ctypes.PyDLL(None)
        value = ctypes.c_int()
        if self._semaphore is None:
            libc.calloc.restype = ctypes.c_void_p
            self._semaphore = ctypes.c_void_p(libc.calloc(1, _SEMAPHORE_BYTES))  # Never freed: a call may be pending.
            libc.sem_init(self._semaphore, 0, 0)
        libc.sem_getvalue(self._semaphore, ctypes.byref(value))
        if value.value == self._asked and libc.Py_AddPendingCall(libc.sem_post, self._semaphore) == 0:
            self._asked += 1
        return value.value
