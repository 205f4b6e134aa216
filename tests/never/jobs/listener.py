"""Prints each signal that it gets, and ends on URG. `daemon` leaves a process behind; `apart` leaves our group.

whyhang passes signals on in order, so a test that sends it URG last has then seen every copy of the others.
"""

import os
import signal
import sys

HEARD = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGURG}

if "daemon" in sys.argv:
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.pause()
        os._exit(0)
    os.wait()  # Until then, a signal to our group could still reach the daemon.
if "apart" in sys.argv:
    os.setsid()
signal.pthread_sigmask(signal.SIG_BLOCK, HEARD)
# One write a line. Unbuffered, `print` writes the newline apart, and another rank's text can come between.
sys.stdout.write(f"listening under {os.getppid()}.\n")
while (number := signal.sigwait(HEARD)) != signal.SIGURG:
    sys.stdout.write(f"got {number.name}\n")
sys.exit(7)
