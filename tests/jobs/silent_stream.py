"""One of two loader workers reads from a decoder that never writes."""

import subprocess
import sys

import torch
from common import HEALTHY, onset, train

DECODERS = {False: "import signal; signal.pause()", True: "import common; common.work()"}


class Clips(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield torch.ones(2)
        if torch.utils.data.get_worker_info().id == 1:
            onset()
            subprocess.check_output([sys.executable, "-c", DECODERS[HEALTHY]], cwd=sys.path[0])  # <-
        yield torch.ones(2)


for _ in torch.utils.data.DataLoader(Clips(), num_workers=2):
    train(1)
