"""with_asyncio.py NAME [healthy] [uvloop]. A learner fed by tasks. With `healthy`, it is slow at the same place."""

import asyncio
import sys
import threading
import time

import torch

NAME, HEALTHY = sys.argv[1], "healthy" in sys.argv
SLOW_S = 7


def compute():
    end = time.monotonic() + SLOW_S
    while time.monotonic() < end:
        sum(range(1000))


async def converse():
    for _ in range(4 * SLOW_S):
        await asyncio.sleep(0.25)


async def every(seconds):
    while True:
        await asyncio.sleep(seconds)


async def fail():
    if HEALTHY:
        return await converse()
    return {}["score"]  # <- dead, lost, spinning, gathered, timed, crowd


async def take(first, second):
    async with first:
        await asyncio.sleep(0.1)
        async with second:  # <- crossed
            if HEALTHY:
                await converse()


def read_a_gate():
    if HEALTHY:
        return compute()
    gate = threading.Lock()
    with gate:
        return gate.acquire()  # <- to_thread


async def rollouts(queue):
    for index in range(6):
        if index == 3 and NAME == "crossed":
            one, two = asyncio.Lock(), asyncio.Lock()
            await asyncio.gather(take(one, two), *[take(two, one)] * (not HEALTHY))
        elif index == 3 and NAME == "to_thread":
            await asyncio.get_running_loop().run_in_executor(None, read_a_gate)
        elif index == 3 and NAME == "unset":
            synced = asyncio.Event()
            if HEALTHY:
                asyncio.ensure_future(converse()).add_done_callback(lambda _, event=synced: event.set())
            await synced.wait()  # <- unset
        elif index == 3:
            await fail()
        await queue.put(index)


async def next_item(queue):
    while NAME == "timed":
        try:
            return await asyncio.wait_for(queue.get(), 0.3)
        except asyncio.TimeoutError:
            continue
    return await queue.get()


async def learn(queue):
    weight = torch.ones(4, requires_grad=True)
    for _ in range(6):
        await next_item(queue)
        weight.sum().backward()


async def main():
    queue, tasks = asyncio.Queue(2), []
    if NAME == "gathered":
        return await asyncio.gather(rollouts(queue), learn(queue), return_exceptions=True)
    if NAME in ("dead", "lost", "spinning", "timed"):
        tasks.append(asyncio.create_task(every(0 if NAME == "spinning" else 0.001)))
    if NAME == "crowd":
        idle = asyncio.Queue()
        tasks += [asyncio.create_task(next_item(idle)) for _ in range(3000)]
    tasks.append(asyncio.create_task(rollouts(queue)))
    if NAME == "lost":
        tasks.pop()
    await learn(queue)


if "uvloop" in sys.argv:
    import uvloop

    uvloop.run(main())
else:
    asyncio.run(main())
