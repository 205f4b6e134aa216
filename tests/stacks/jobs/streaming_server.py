"""streaming_server.py KIND. A server on loopback that sends one event at once, and the others as they come.

With /events none ever comes, and /ticks sleeps between two. /socket is a WebSocket that has no news.
The producer of /locked is blocked, and that of /raises has died. /outlives sends a part after another thread has died.
/deadlocks waits for a lock in the middle of its answer. /gathers and /stuck send nothing at all.
"""

import asyncio
import http.server
import queue
import sys
import threading
import time

from idle_server import announce, listener, run_grpc, run_grpc_aio

NEVER_RELEASED = threading.Lock()


def produce(path, events):
    if path == "raises":
        raise ValueError("the prompt is too long")  # <- raises
    for token in range(9):
        NEVER_RELEASED.acquire()  # <- locked
        events.put(str(token))


def stream(path):
    events = queue.Queue()
    yield "hello"
    if path in ("locked", "raises"):
        threading.Thread(target=produce, args=(path, events), daemon=True).start()
    if path == "outlives":
        threading.Thread(target=produce, args=("raises", [None] * 9999), daemon=True).start()
        time.sleep(2)
        yield "still here"
    while path == "ticks":
        time.sleep(900)  # <- ticks
        yield "tick"
    while True:
        yield events.get()  # <- events, gathers, outlives


async def stream_in_turn():
    events = asyncio.Queue()
    yield "hello"
    while True:
        yield await events.get()  # <- awaits


async def deadlock():
    lock = asyncio.Lock()
    while True:
        await lock.acquire()  # <- deadlocks
        yield "hello"


def serve_http():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            for number, event in enumerate(stream(self.path[1:])):
                if number == 0:
                    self.send_response(200)
                    self.end_headers()
                self.wfile.write(event.encode())

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    announce(server.server_address[1])
    server.serve_forever()


def serve_fastapi():
    import fastapi
    import uvicorn
    from fastapi.responses import StreamingResponse

    app = fastapi.FastAPI()

    @app.get("/gathers")
    def gather():
        return "".join(stream("events"))

    @app.get("/stuck")
    async def stick():
        await asyncio.Queue().get()  # <- stuck

    @app.get("/deadlocks")
    async def stream_once():
        return StreamingResponse(deadlock())

    @app.get("/{path}")
    async def events(path: str):
        return StreamingResponse(stream_in_turn() if path == "awaits" else stream(path))

    listening = listener()
    uvicorn.run(app, fd=listening.fileno(), log_level="error")


def serve_aiohttp():
    from aiohttp import web

    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        async for event in stream_in_turn():
            await response.write(event.encode())

    async def subscribe(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.receive()
        news = asyncio.Queue()
        while True:
            await socket.send_str(await asyncio.wait_for(news.get(), 900))  # <- socket

    app = web.Application()
    app.router.add_get("/socket", subscribe)
    app.router.add_get("/{path}", handle)
    web.run_app(app, sock=listener(), print=None)


def grpc_handlers(streaming):
    import grpc

    return [grpc.method_handlers_generic_handler("Scores", {"One": grpc.unary_stream_rpc_method_handler(streaming)})]


def serve_grpc():
    run_grpc(grpc_handlers(lambda path, _: map(str.encode, stream(path.decode()))))


def serve_grpc_aio():
    async def one(path, context):
        async for event in stream_in_turn():
            yield event.encode()

    run_grpc_aio(grpc_handlers(one))


if __name__ == "__main__":
    globals()[f"serve_{sys.argv[1]}"]()
