"""Blocks a thread in each of four calls that a host can wait in. It needs STANDIN_STUCK_GPU=0, and no torch."""

import ctypes
import threading
from ctypes import byref, c_size_t, c_void_p

FLOAT32 = 7  # ncclFloat32
DEVICE_TO_HOST = 2  # cudaMemcpyDeviceToHost

cuda = ctypes.CDLL("libcuda.so.1")


class Dim3(ctypes.Structure):
    _fields_ = [("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint)]


def allocate() -> c_void_p:
    pointer = c_void_p()
    cuda.cudaMalloc(byref(pointer), c_size_t(4))
    return pointer


def launch_kernel(stream: c_void_p) -> None:
    cuda.cudaLaunchKernel(None, Dim3(1, 1, 1), Dim3(1, 1, 1), None, c_size_t(0), stream)


def stuck_stream() -> c_void_p:
    stream = c_void_p()
    cuda.cudaStreamCreateWithFlags(byref(stream), 0)
    launch_kernel(stream)
    return stream


def synchronize() -> None:
    cuda.cudaStreamSynchronize(stuck_stream())


def fill_launch_queue() -> None:
    stream = stuck_stream()
    while True:
        launch_kernel(stream)


def copy_to_host() -> None:
    cuda.cudaMemcpyAsync(ctypes.create_string_buffer(4), allocate(), c_size_t(4), DEVICE_TO_HOST, stuck_stream())


def send_to_absent_peer() -> None:
    comms = (c_void_p * 2)()
    cuda.ncclCommInitAll(comms, 2, None)
    cuda.ncclGroupStart()
    cuda.ncclSend(allocate(), c_size_t(1), FLOAT32, 1, c_void_p(comms[0]), None)
    cuda.ncclGroupEnd()


if __name__ == "__main__":
    for wait in (synchronize, fill_launch_queue, copy_to_host, send_to_absent_peer):
        threading.Thread(target=wait).start()
    print("started", flush=True)
