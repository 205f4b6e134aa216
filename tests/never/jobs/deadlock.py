"""Hangs at once, without torch."""

import threading

print("about to hang")
threading.Event().wait()  # <-
