"""with_service.py PLACE KIND... [healthy]. Each rank from 1 on asks a server of one kind, and rank 0 waits for them.

PLACE is `child` or `thread`, of rank 0, or `beside` the ranks. Request 1 returns with a lock held, and request 2 wants
it. In the healthy twin, request 2 computes for a while.
"""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

PLACE = sys.argv[1]
KINDS = [word for word in sys.argv[2:] if word != "healthy"]
HEALTHY = "healthy" in sys.argv
WORK_S = float(os.environ.get("WORK_S", 7))
NO_PROXY = [("grpc.enable_http_proxy", 0)]
cache_lock = threading.Lock()


def work(step):
    end = time.monotonic() + WORK_S
    while step == 2 and time.monotonic() < end:
        sum(range(1000))


def score(step):
    cache_lock.acquire()  # <- stuck
    if step == 1 and not HEALTHY:
        return b"0"
    work(step)
    cache_lock.release()
    return b"1"


async def score_in_turn(turn, step):
    await turn.acquire()  # <- awaits
    if step == 1 and not HEALTHY:
        return b"0"
    await asyncio.to_thread(work, step)
    turn.release()
    return b"1"


def serve_http(kind, announce):
    import http.server

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = score(int(self.path.rpartition("/")[2]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    announce(server.server_address[1])
    server.serve_forever()


def serve_fastapi(kind, announce):
    import fastapi
    import uvicorn

    app = fastapi.FastAPI()
    turn = asyncio.Lock()

    @app.get("/fastapi_def/{step}")
    def on_a_thread(step: int):
        return score(step)

    @app.get("/fastapi_async/{step}")
    async def as_a_task(step: int):
        return await score_in_turn(turn, step)

    @app.get("/fastapi_blocking/{step}")
    async def on_the_loop(step: int):
        return score(step)

    listener = socket.create_server(("127.0.0.1", 0))
    announce(listener.getsockname()[1])
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def serve_aiohttp(kind, announce):
    from aiohttp import web

    turn = asyncio.Lock()

    async def handle(request):
        return web.Response(body=await score_in_turn(turn, int(request.match_info["step"])))

    app = web.Application()
    app.router.add_get("/aiohttp/{step}", handle)
    listener = socket.create_server(("127.0.0.1", 0))
    announce(listener.getsockname()[1])
    web.run_app(app, sock=listener, print=None, handle_signals=False)


def serve_grpc(kind, announce):
    import grpc

    def one(request, context):
        return score(int(request))

    def many(request, context):
        yield score(int(request))

    async def one_in_turn(request, context):
        return await score_in_turn(turn, int(request))

    async def serve_asynchronously():
        server = grpc.aio.server(handlers=handlers(one_in_turn))
        announce(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        await server.wait_for_termination()

    def handlers(unary):
        methods = {"One": grpc.unary_unary_rpc_method_handler(unary)}
        methods["Many"] = grpc.unary_stream_rpc_method_handler(many)
        return [grpc.method_handlers_generic_handler("Reward", methods)]

    turn = asyncio.Lock()
    if kind == "grpc_aio":
        asyncio.run(serve_asynchronously())
    server = grpc.server(ThreadPoolExecutor(2), handlers(one))
    announce(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination()


def ask_by_http(kind, port, step):
    import http.client

    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", f"/{kind}/{step}")
    return connection.getresponse().read()


def ask_by_grpc(kind, port, step):
    import grpc

    async def ask_asynchronously():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", NO_PROXY) as channel:
            return await channel.unary_unary("/Reward/One")(request, wait_for_ready=True)

    request = str(step).encode()
    if kind == "grpc_aio":
        return asyncio.run(ask_asynchronously())
    with grpc.insecure_channel(f"127.0.0.1:{port}", NO_PROXY) as channel:
        if kind == "grpc_future":
            return channel.unary_unary("/Reward/One").future(request, wait_for_ready=True).result()
        if kind == "grpc_stream":
            return list(channel.unary_stream("/Reward/Many")(request, wait_for_ready=True))
        return channel.unary_unary("/Reward/One")(request, wait_for_ready=True)


def start_servers():
    """Return the processes. Each server writes its port to a file in FOLDER."""
    if PLACE == "thread":
        for kind in KINDS:
            threading.Thread(target=serve, args=(kind,), daemon=True).start()
        return []
    return [subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"SERVE": kind}) for kind in KINDS]


def serve(kind):
    def announce(port):
        os.symlink(str(port), f"{FOLDER}/{kind}")

    servers = {"http": serve_http, "fastapi": serve_fastapi, "aiohttp": serve_aiohttp, "grpc": serve_grpc}
    servers[kind.partition("_")[0]](kind, announce)


def train(rank):
    servers = start_servers() if rank == 0 and PLACE != "beside" else []
    while len(os.listdir(FOLDER)) < len(KINDS):
        time.sleep(0.1)
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/store", rank=rank, world_size=len(KINDS) + 1)
    for step in range(4):
        if rank > 0:
            kind = KINDS[rank - 1]
            ask = ask_by_grpc if kind.startswith("grpc") else ask_by_http
            print("asking", flush=True)
            ask(kind, int(os.readlink(f"{FOLDER}/{kind}")), step)
        dist.all_reduce(torch.ones(1))
    for server in servers:
        server.kill()


if "SERVE" in os.environ:
    FOLDER = os.environ["FOLDER"]
    serve(os.environ["SERVE"])
else:
    FOLDER = os.environ["FOLDER"] = tempfile.mkdtemp()
    beside = start_servers() if PLACE == "beside" else []

    import torch
    import torch.distributed as dist

    torch.multiprocessing.start_processes(train, (), len(KINDS) + 1, start_method="fork")
    for process in beside:
        process.kill()
