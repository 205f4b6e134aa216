"""idle_server.py KIND [BESIDE]. A server on loopback, which prints its port and waits for requests.

/ok answers at once, /nap and /blocks after a moment, and /stuck, /awaits and /polls never. BESIDE is what the main
thread does while the server runs on another. With UNIX_SOCKET set, a library's server listens there.
"""

import asyncio
import http.server
import multiprocessing
import os
import queue
import signal
import socket
import socketserver
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor


def answer(path):
    if path == "stuck":
        queue.Queue().get()  # <- stuck
    if path == "nap":
        time.sleep(0.3)
    while path == "polls":
        time.sleep(0.3)  # <- polls
    return "ok"


async def answer_in_turn(path):
    if path == "awaits":
        await asyncio.Queue().get()  # <- awaits
    if path == "nap":
        await asyncio.sleep(0.3)
    return "ok"


def announce(port):
    print("port", port, flush=True)


def listener():
    if "UNIX_SOCKET" in os.environ:
        listening = socket.create_server(os.environ["UNIX_SOCKET"], family=socket.AF_UNIX)
        announce(0)
        return listening
    listening = socket.create_server(("127.0.0.1", 0))
    announce(listening.getsockname()[1])
    return listening


def make_app():
    import fastapi

    app = fastapi.FastAPI()

    @app.get("/awaits")
    async def as_a_task():
        return await answer_in_turn("awaits")

    @app.get("/blocks")
    async def on_the_loop():
        return answer("nap")

    @app.get("/{path}")
    def on_a_thread(path: str):
        return answer(path)

    return app


def serve_fastapi(workers=1):
    import uvicorn

    listening = listener()
    uvicorn.run("idle_server:make_app", factory=True, fd=listening.fileno(), workers=workers, log_level="error")


def serve_workers():
    serve_fastapi(workers=2)


def serve_aiohttp():
    from aiohttp import web

    async def handle(request):
        return web.Response(text=await answer_in_turn(request.match_info["path"]))

    app = web.Application()
    app.router.add_get("/{path}", handle)
    web.run_app(app, sock=listener(), print=None)


def serve_http():
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            body = answer(self.path[1:]).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    if "UNIX_SOCKET" in os.environ:
        server = socketserver.ThreadingUnixStreamServer(os.environ["UNIX_SOCKET"], Handler)
        announce(0)
    else:
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        announce(server.server_address[1])
    server.serve_forever()


def serve_with_a_pool():
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
    pool.submit(int).result()
    serve_http()


def serve_by_hand():
    listening = listener()
    while True:
        connection, _ = listening.accept()
        with connection:
            connection.recv(1000)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")


def serve_asyncio():
    async def handle(reader, writer):
        await reader.read(1000)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        writer.close()

    async def main():
        async with await asyncio.start_server(handle, sock=listener()):
            await asyncio.Future()

    asyncio.run(main())


def grpc_handlers(unary):
    import grpc

    return [grpc.method_handlers_generic_handler("Scores", {"One": grpc.unary_unary_rpc_method_handler(unary)})]


def serve_grpc():
    run_grpc(grpc_handlers(lambda path, _: answer(path.decode()).encode()))


def run_grpc(handlers):
    import grpc

    server = grpc.server(ThreadPoolExecutor(2), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    announce(port)
    server.wait_for_termination()


def serve_grpc_aio():
    async def one(path, context):
        return (await answer_in_turn(path.decode())).encode()

    run_grpc_aio(grpc_handlers(one))


def run_grpc_aio(handlers):
    import grpc

    async def main():
        server = grpc.aio.server(handlers=handlers)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        announce(port)
        await server.wait_for_termination()

    asyncio.run(main())


def sleeps():
    while True:
        time.sleep(3600)


def pauses():
    signal.pause()


def awaits_term():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    stop.wait()


def awaits_an_event():
    ready = threading.Event()
    ready.wait()  # <- event


def polls_a_file():
    while not os.path.exists("ready"):
        time.sleep(0.2)  # <- file


def trains():
    import torch

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scored = threading.Event()
    print("training", flush=True)
    for step in range(5):
        weight.sum().backward()
        optimizer.step()
        if step == 3:
            scored.wait()  # <- trains


if __name__ == "__main__":
    serve = globals()[f"serve_{sys.argv[1]}"]
    if sys.argv[2:]:
        threading.Thread(target=serve, daemon=True).start()
        globals()[sys.argv[2]]()
    else:
        serve()
