"""Finding the other doctors that torchrun or srun has started, and talking to them."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from whyhang.collect.deadline import wait_until
from whyhang.doctor.interpreter import Child
from whyhang.model import InputError
from whyhang.model.ranks import MAX_RANKS

_DAY_S = 86400
_SLACK_S = 30
"""How much longer than it was asked to wait the relay may take to answer."""
_SLURM_PORTS = range(20000, 30000)
"""The ports from which the tasks of a Slurm step choose one by its ids. They lie below Linux's ephemeral ports."""


class Launch(NamedTuple):
    """This doctor's place among those that one launcher has started."""

    rank: int
    size: int
    address: tuple[str, int]
    serves: bool
    """Whether this doctor must start the store, because torchrun's agent has not."""
    name: str
    """The prefix of this launch's keys in the store."""


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    """Return this doctor's launch, or None if it is alone. A batch script has SLURM_PROCID too, but no step."""

    def number(name: str, least: int, limit: int) -> int:
        value = environment.get(name, "")
        if not (value.isdecimal() and least <= int(value) < limit):
            raise InputError(f"{name}={value} is not a number from {least} to {limit - 1}; mend it, or use --local.")
        return int(value)

    host = environment.get("MASTER_ADDR")
    if host and "RANK" in environment and "WORLD_SIZE" in environment:
        rank_name = "RANK"
        size_name = "WORLD_SIZE"
    elif "SLURM_STEP_NUM_TASKS" in environment and "SLURM_PTY_PORT" not in environment:
        rank_name = "SLURM_PROCID"
        size_name = "SLURM_STEP_NUM_TASKS"
        host = host or _first_node(environment.get("SLURM_STEP_NODELIST", ""))
    else:
        return None
    size = number(size_name, 1, MAX_RANKS)
    if size == 1:
        return None
    rank = number(rank_name, 0, size)
    if "MASTER_PORT" in environment or rank_name == "RANK":
        port = number("MASTER_PORT", 1, 1 << 16)
    else:
        job_id = number("SLURM_JOB_ID", 0, 1 << 32)
        step_id = number("SLURM_STEP_ID", 0, 1 << 32)
        port = _SLURM_PORTS[(job_id * 7 + step_id) % len(_SLURM_PORTS)]
    serves = rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    name = f"whyhang-doctor/{environment.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return Launch(rank=rank, size=size, address=(host, port), serves=serves, name=name)


def _first_node(nodes: str) -> str:
    """Return the first of a Slurm node list: `gpu03` for `gpu[03-04,07],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def source_address(address: tuple[str, int]) -> str | None:
    """Return our own address on the route to this one. Connecting a datagram socket sends nothing."""
    try:
        domain, kind, _, _, target = min(socket.getaddrinfo(*address, type=socket.SOCK_DGRAM))
        with socket.socket(domain, kind) as route:
            route.connect(target)
            return str(route.getsockname()[0])
    except (OSError, UnicodeError):
        return None


class LostTouch(Exception):
    """Another doctor, or the store, does not answer. The message says which."""


def start_relay(launch: Launch, python: str) -> Child:
    """Start the child that carries this doctor's messages to and from the store."""
    host, port = launch.address
    task = {"trial": "relay", "host": host, "port": port, "serve": launch.serves}
    return Child(python, task, os.environ, limit_s=_DAY_S)


class Mailbox:
    """Messages by name, kept in torch's own store, so that no port is needed that the job would not need."""

    def __init__(self, launch: Launch, relay: Child, deadline_s: float) -> None:
        self._launch = launch
        self._relay = relay
        self._await("stage", deadline_s)

    def put(self, messages: Mapping[str, object]) -> None:
        encoded = {self._key(name): msgspec.json.encode(value).decode() for name, value in messages.items()}
        self._ask(put=encoded, get=(), wait_s=0)

    def get(self, names: Sequence[str], kind: Any, wait_s: float) -> list[Any]:
        """Return the messages of these names, with None for each that has not come in time."""
        values = self._ask({}, [self._key(name) for name in names], wait_s)
        try:
            return [None if value is None else msgspec.json.decode(value, type=kind) for value in values]
        except msgspec.DecodeError:
            raise LostTouch("The nodes do not understand each other: their versions of whyhang differ.") from None

    def _key(self, name: str) -> str:
        return f"{self._launch.name}/{name}"

    def _ask(self, put: Mapping[str, str], get: Sequence[str], wait_s: float) -> Any:
        self._relay.send({"put": put, "get": get, "wait_s": wait_s})
        return self._await("values", wait_s + _SLACK_S)

    def _await(self, key: str, deadline_s: float) -> Any:
        relay = self._relay
        wait_until(lambda: relay.ended() or key in relay.said, deadline_s)
        if key not in relay.said:
            host, port = self._launch.address
            why = relay.error or f"no answer in {deadline_s:.0f} s"
            raise LostTouch(f"Rank {self._launch.rank} cannot use the rendezvous at {host}:{port}: {why}.")
        return relay.said.pop(key)
