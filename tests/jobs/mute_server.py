"""Rank 1 reads from a server that never answers."""

import socket
import threading

from common import HEALTHY, launch, onset, train, trickle


def answer(listener):
    with listener.accept()[0] as connection:
        trickle(connection.sendall)


def main(rank):
    train()
    if rank == 1:
        listener = socket.create_server(("127.0.0.1", 0))
        if HEALTHY:
            threading.Thread(target=answer, args=(listener,)).start()
        onset()
        with socket.create_connection(listener.getsockname()) as connection:
            connection.makefile("rb").read()  # <-
    train()


launch(main, 3)
