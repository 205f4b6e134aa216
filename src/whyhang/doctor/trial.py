"""One node's share of one attempt at a live trial."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from whyhang.collect.deadline import wait_until
from whyhang.doctor.host import Host
from whyhang.doctor.interpreter import IMPORT_DEADLINE_S, Child
from whyhang.doctor.network_checks import IFNAME, nccl_selects
from whyhang.model import Record

Trial = Literal["gloo", "nccl", "replicate"]

_OF_A_REAL_JOB = ("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
_LEAVE_NO_TRACE = {"NCCL_RAS_ENABLE": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_FR_DUMP_ON_TIMEOUT": "0"}
"""A trial must not overwrite a job's files, or answer on its RAS port."""


class Order(Record, frozen=True, tag=True):
    trial: Trial
    name: str
    size: int
    first_rank: int
    devices: tuple[tuple[int, ...], ...]
    """Those of each process to start."""
    changes: dict[str, str | None]
    """To the environment. None unsets."""
    timeout_s: float
    loopback: bool


class Outcome(Record, frozen=True):
    result: Literal["failed", "hung", "unstarted", "passed"]
    detail: str = ""


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """The one that says most: an error before a hang, and a cause before the broken connections that follow it."""
    order = ("failed", "hung", "unstarted", "passed")
    return min(outcomes, key=lambda outcome: (order.index(outcome.result), " by peer" in outcome.detail))


def carry_out(order: Order, python: str, host: Host, address: tuple[str, int] | None) -> Outcome:
    if not order.devices:
        return Outcome("passed")
    environment = _environment(order, host)
    limit_s = IMPORT_DEADLINE_S + order.timeout_s + 30
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="whyhang-doctor-"))
        task = {"trial": order.trial, "name": order.name, "size": order.size, "address": address}
        task["file"] = os.path.join(folder, "store")
        children = [
            stack.enter_context(Child(python, {**task, "rank": rank, "devices": devices}, environment, limit_s))
            for rank, devices in enumerate(order.devices, order.first_rank)
        ]

        def over() -> bool:
            ended = [child.ended() for child in children]
            return all(ended) or any("error" in child.said for child in children)

        if not wait_until(lambda: over() or all("stage" in child.said for child in children), IMPORT_DEADLINE_S):
            return Outcome("unstarted", f"its processes did not all start within {IMPORT_DEADLINE_S} s")
        wait_until(over, order.timeout_s)
        return worst([_outcome(child) for child in children])


def _outcome(child: Child) -> Outcome:
    if child.error:
        return Outcome("failed", child.error)
    stage = child.said.get("stage", "while setting up")
    return Outcome("passed") if stage == "done" else Outcome("hung", stage)


def _environment(order: Order, host: Host) -> dict[str, str]:
    wanted = {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", **host.environment, **order.changes, **_LEAVE_NO_TRACE}
    environment = {name: value for name, value in wanted.items() if value is not None and name not in _OF_A_REAL_JOB}
    if order.loopback:
        environment.pop("NCCL_COMM_ID", None)
        environment |= _onto_loopback(replace(host, environment=environment))
    return environment


def _onto_loopback(host: Host) -> Mapping[str, str]:
    """Every real interface becomes `lo`. A name that matches none stays, to fail here as it would in the job."""
    gloo, nccl = (host.setting(IFNAME[backend]) or "lo" for backend in ("gloo", "nccl"))
    return {
        IFNAME["gloo"]: ",".join("lo" if name in host.addresses else name for name in gloo.split(",")),
        IFNAME["nccl"]: "lo" if nccl_selects(nccl, host.addresses) else nccl,
    }
