"""with_server.py KIND NAME [healthy]. Rank 0 asks a server, its child, which has no torch. Rank 1 waits for rank 0."""

import asyncio
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time

KIND, NAME, HEALTHY = sys.argv[1], sys.argv[2], "healthy" in sys.argv
engine = threading.Lock()


def reload_weights():
    with engine:  # <- stuck
        pass


def generate(request):
    end = time.monotonic() + 7
    with engine:
        while request == b"2" and HEALTHY and time.monotonic() < end:
            sum(range(1000))
        if request == b"2" and not HEALTHY and NAME == "dead":
            raise MemoryError("the cache is full")  # <- dead
        if request == b"2" and not HEALTHY:
            reload_weights()
    return b"1"


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(generate(self.request.recv(1)))


async def serve_asynchronously():
    turn = asyncio.Lock()

    async def reload_weights():
        async with turn:  # <- stuck
            pass

    async def handle(reader, writer):
        request = await reader.read(1)
        async with turn:
            if request == b"2" and not HEALTHY:
                await reload_weights()
            writer.write(generate(request))

    server = await asyncio.start_server(handle, "127.0.0.1")
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


def serve():
    if KIND == "asyncio":
        asyncio.run(serve_asynchronously())
    elif KIND == "zmq":
        import zmq

        replies = zmq.Context().socket(zmq.REP)
        print(replies.bind_to_random_port("tcp://127.0.0.1"), flush=True)
        while True:
            replies.send(generate(replies.recv()))
    elif KIND == "unix":
        server = socketserver.UnixStreamServer(os.path.join(tempfile.mkdtemp(dir="."), "socket"), Handler)
        print(os.path.relpath(server.server_address), flush=True)
        server.serve_forever()
    else:
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        print(server.server_address[1], flush=True)
        server.serve_forever()


def ask(address, request):
    if KIND == "zmq":
        import zmq

        with zmq.Context.instance().socket(zmq.REQ) as requests:
            requests.connect(f"tcp://127.0.0.1:{address}")
            requests.send(request)
            return requests.recv()
    family, target = (socket.AF_UNIX, address) if KIND == "unix" else (socket.AF_INET, ("127.0.0.1", int(address)))
    if NAME == "queued" and request == b"2":  # The server is stuck on this, and never accepts the next.
        other = socket.socket(family)
        other.connect(target)
        other.sendall(request)
    with socket.socket(family) as connection:
        connection.connect(target)
        connection.sendall(b"0" if NAME == "queued" else request)
        return connection.recv(1)


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    if rank == 0:
        server = subprocess.Popen([sys.executable, *sys.argv, "serve"], stdout=subprocess.PIPE, text=True)
        address = server.stdout.readline().strip()
    for step in range(4):
        if rank == 0:
            ask(address, str(step).encode())
        dist.broadcast(torch.ones(1), 0)
    if rank == 0:
        server.kill()
    dist.barrier()


if "serve" in sys.argv:
    serve()
else:
    import torch
    import torch.distributed as dist

    torch.multiprocessing.start_processes(train, (os.path.join(tempfile.mkdtemp(), "store"),), 2, start_method="fork")
