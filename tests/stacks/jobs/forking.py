"""Three forked ranks with a launcher's variables, so that a framework is imported only once."""

import os
import socket
import sys

import torch.multiprocessing

NAME = sys.argv[1]
HEALTHY = "healthy" in sys.argv


def _member(rank, main, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    main(rank)


def launch(main):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torch.multiprocessing.start_processes(_member, (main, port), 3, start_method="fork")
