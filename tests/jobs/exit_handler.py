"""An exit handler waits for a child whose input it never closes."""

import atexit
import subprocess

from common import HEALTHY, onset, train, work


def close(encoder):
    onset()
    if HEALTHY:
        work()
        encoder.stdin.close()
    encoder.wait()  # <-


atexit.register(close, subprocess.Popen(["cat"], stdin=subprocess.PIPE))
train()
