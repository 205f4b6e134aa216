"""An interpreter with two GPUs that are not there. It tests the doctor's search, and says nothing about NCCL.

PRETEND says how its trials go wrong, and CURE names the variable that mends them. Each trial process is logged.
"""

import json
import os
import signal
import sys


def say(**facts):
    print("whyhang-doctor:", json.dumps(facts), flush=True)


task, fault = json.loads(sys.argv[2]), os.environ.get("PRETEND")
if task["trial"] == "describe":
    say(versions={"python": "3.11.9", "torch": "2.4.0", "nccl": "2.20.5"}, backends=["gloo", "nccl"], devices=2)
else:
    settings = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    with open(os.environ["LOG"], "a") as log:
        print(json.dumps({**task, "pid": os.getpid(), "environment": settings}), file=log)
    say(stage="in all_reduce")
    if task["trial"] == "nccl" and os.environ.get("CURE", "") not in os.environ:
        if fault == "hang":
            signal.pause()
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "error" or (fault == "once" and task["name"].endswith("/1")):
            print("node:1:1 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a")
            say(error="RuntimeError: NCCL error: unhandled system error")
            sys.exit()
say(stage="done")
