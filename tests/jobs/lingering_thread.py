"""Training ends, and a thread that is no daemon waits for more to upload."""

import queue
import threading

from common import HEALTHY, onset, train, work

uploads = queue.Queue()


def upload():
    while uploads.get():  # <-
        work()


threading.Thread(target=upload).start()
train()
onset()
if HEALTHY:
    uploads.put(True)
    uploads.put(False)
