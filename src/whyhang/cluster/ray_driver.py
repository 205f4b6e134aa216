"""Runs its arguments on every node of a Ray cluster. It is a process of its own, because Ray may never answer."""

import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from whyhang.model.text import as_text


def main() -> str | None:
    """Print what the command prints on each node, and return what went wrong."""

    def run(arguments: list[str]) -> tuple[bytes, bytes]:
        """Run Python on a node. This is nested so that Ray sends it by value, and a node without whyhang can say so."""
        import subprocess
        import sys

        done = subprocess.run([sys.executable, *arguments], capture_output=True, check=False)
        return done.stdout, done.stderr if done.returncode else b""

    try:
        ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, RuntimeError, ValueError):
        return "no running Ray cluster was found; run this on one of its nodes, or set RAY_ADDRESS"
    task = ray.remote(num_cpus=0, max_retries=0)(run)
    waiting = []
    for node in ray.nodes():
        if node["Alive"]:
            on_this_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            waiting.append(task.options(scheduling_strategy=on_this_node).remote(sys.argv[2:]))
    failure = None
    while waiting:
        (finished,), waiting = ray.wait(waiting)
        try:
            stdout, stderr = ray.get(finished)
        except ray.exceptions.RayError as error:
            stdout = b""
            stderr = type(error).__name__.encode()
        sys.stdout.buffer.write(stdout)
        sys.stdout.buffer.flush()
        failure = as_text(stderr).strip() or failure
    return failure
