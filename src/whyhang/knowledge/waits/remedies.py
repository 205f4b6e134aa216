"""Remedies that rows in several modules share."""

CALL_TASK_DONE = "Call `task_done()` in a `finally`, so that an error or a `continue` cannot skip it."
DELETE_LOCK_FILE = "Find out what should make or remove this file. If a dead run left a lock file behind, delete it."
EMPTY_THE_QUEUE = (
    "Empty the queue before joining its writer. `cancel_join_thread()` there also ends the wait, but loses what is "
    "unsent."
)
ONE_LOCK_ORDER = "Take locks in one order everywhere, hold none while waiting for a thread, and release them in `with`."
SET_THE_KEY = "Find the rank that should set this key, and why it does not, or builds the key's name otherwise."
