"""One node's share of one attempt at a live trial."""

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from whyhang.collect.deadline import wait_until
from whyhang.doctor.host import Host
from whyhang.doctor.interpreter import ALARM_MARGIN_S, IMPORT_DEADLINE_S, Child
from whyhang.doctor.network_checks import IFNAME, nccl_selects
from whyhang.model import Record

Trial = Literal["gloo", "nccl", "replicate"]

_OF_A_REAL_JOB = ("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
_LEAVE_NO_TRACE = {"NCCL_RAS_ENABLE": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_FR_DUMP_ON_TIMEOUT": "0"}
"""The settings that keep a trial from overwriting a job's files, or answering on its RAS port."""


class Order(Record, frozen=True, tag=True):
    """What rank 0 asks of one member for one attempt."""

    trial: Trial
    name: str
    size: int
    first_rank: int
    devices: tuple[tuple[int, ...], ...]
    """The GPUs of each process to start."""
    changes: dict[str, str | None]
    """The changes to the environment. None unsets a variable."""
    timeout_s: float
    loopback: bool


class Outcome(Record, frozen=True):
    """How one attempt went."""

    result: Literal["failed", "hung", "unstarted", "passed"]
    detail: str = ""


def worst(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcome that says most: an error before a hang, and a cause before the connections that it broke."""
    order = ("failed", "hung", "unstarted", "passed")

    def rank(outcome: Outcome) -> tuple[int, bool]:
        is_a_broken_connection = " by peer" in outcome.detail
        return order.index(outcome.result), is_a_broken_connection

    return min(outcomes, key=rank)


def carry_out(order: Order, python: str, host: Host, address: tuple[str, int] | None) -> Outcome:
    """Start this member's processes for one attempt, and return how they fared."""
    if not order.devices:
        return Outcome("passed")
    environment = _environment(order, host)
    limit_s = IMPORT_DEADLINE_S + order.timeout_s + ALARM_MARGIN_S
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="whyhang-doctor-"))
        task = {"trial": order.trial, "name": order.name, "size": order.size, "address": address}
        task["file"] = os.path.join(folder, "store")
        children = [
            stack.enter_context(Child(python, {**task, "rank": rank, "devices": devices}, environment, limit_s=limit_s))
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
    """Return the settings of interfaces with `lo` for every real one.

    A name that matches none stays, to fail here as it would in the job.
    """
    gloo = host.setting(IFNAME["gloo"]) or "lo"
    nccl = host.setting(IFNAME["nccl"]) or "lo"
    return {
        IFNAME["gloo"]: ",".join("lo" if name in host.addresses else name for name in gloo.split(",")),
        IFNAME["nccl"]: "lo" if nccl_selects(nccl, host.addresses) else nccl,
    }
