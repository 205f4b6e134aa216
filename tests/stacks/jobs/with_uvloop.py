"""with_uvloop.py NAME. What a loop without Python frames or attributes could hide."""

import asyncio
import sys
import time

import uvloop

NAME = sys.argv[1]


def work_a_little(done, end):
    sum(range(1_000_000))
    if time.monotonic() < end:
        asyncio.get_running_loop().call_later(0.05, work_a_little, done, end)
    else:
        done.set()


async def tick():
    while True:
        await asyncio.sleep(0.2)


async def poll(queue):
    while True:
        try:
            async with asyncio.timeout(0.5):
                return await queue.get()  # <- polling
        except TimeoutError:
            continue


async def main():
    done = asyncio.Event()
    if NAME == "polling":
        await poll(asyncio.Queue())
    if NAME == "callbacks":
        ticker = asyncio.create_task(tick())
        work_a_little(done, time.monotonic() + 12)
        await done.wait()
        return ticker.cancel()
    await done.wait()  # <- run_forever, run_until_complete


if NAME.startswith("run_"):
    loop = uvloop.new_event_loop()
    task = loop.create_task(main())
    getattr(loop, NAME)(*[task] * (NAME == "run_until_complete"))
else:
    uvloop.run(main())
