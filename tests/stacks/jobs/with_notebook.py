"""with_notebook.py NAME. Runs cells in a real kernel. Between the first two, it waits for a line on stdin."""

import sys

from jupyter_client.manager import start_new_kernel

TRAIN = """import torch
torch.ones(4, requires_grad=True).sum().backward()
1 / 0"""
CELLS = {
    "idle": TRAIN,
    "stuck": """import queue
batches = queue.Queue()
first_batch = batches.get()""",
    "awaiting": """import asyncio
ready = asyncio.Event()
await ready.wait()""",
}

manager, client = start_new_kernel(kernel_name="python3")
try:
    client.execute_interactive(TRAIN, output_hook=lambda message: None)
    print("between cells", flush=True)
    sys.stdin.readline()
    client.execute_interactive(CELLS[sys.argv[1]], output_hook=lambda message: None)
finally:
    manager.shutdown_kernel(now=True)
