"""Runs its arguments on every node of a Ray cluster. It is a process of its own, because Ray may never answer."""

import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from whyhang.model.text import as_text


def main() -> str | None:
    """Returns what went wrong."""

    def run(arguments: list[str]) -> tuple[bytes, bytes]:
        """Nested, so that it is sent by value, and a node without whyhang can say so."""
        import subprocess
        import sys

        done = subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
        return done.stdout, done.stderr if done.returncode else b""

    try:
        ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, RuntimeError, ValueError):
        return "no running Ray cluster was found; run this on one of its nodes, or set RAY_ADDRESS"
    task = ray.remote(num_cpus=0, max_retries=0)(run)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"])
    waiting = [task.options(scheduling_strategy=place).remote(sys.argv[2:]) for place in places]
    failure = None
    while waiting:
        (finished,), waiting = ray.wait(waiting)
        try:
            printed, said = ray.get(finished)
        except ray.exceptions.RayError as error:
            printed, said = b"", type(error).__name__.encode()
        sys.stdout.buffer.write(printed)
        sys.stdout.buffer.flush()
        failure = as_text(said).strip() or failure
    return failure
