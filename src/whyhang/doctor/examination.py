"""The whole of `whyhang doctor`: this machine's checks, the meeting with other nodes, and the trials."""

import contextlib
import functools
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from whyhang.collect.gpu import NO_DRIVER, read_gpus
from whyhang.collect.tracing import tracing_gap
from whyhang.doctor import limit_checks
from whyhang.doctor.checks import GRAVITY, checks_before_training
from whyhang.doctor.cure import run_trial
from whyhang.doctor.gpu_checks import in_use, name_gpus
from whyhang.doctor.host import Host
from whyhang.doctor.interpreter import Installation, find_installation
from whyhang.doctor.launcher import Launch, LostTouch, Mailbox, find_launch, source_address, start_relay
from whyhang.doctor.network_checks import IFNAME, usable_interfaces
from whyhang.doctor.settings_check import risky_settings
from whyhang.doctor.team import Member, Team, follow
from whyhang.doctor.trial import carry_out
from whyhang.model import Check, Gpu
from whyhang.model.ranks import name_ranks

_DRIVER_DEADLINE_S = 30
_MEETING_S = 120
_MEETING_REMEDY = (
    "See that MASTER_ADDR is an address of the first node that the others can reach, that MASTER_PORT is free and "
    "open, and that every task started. To check this machine alone, use --local."
)


def examine(
    python: str | None,
    timeout_s: float | None,
    local: bool,
    tell: Callable[[str], None],
    report: Callable[[Sequence[Check]], int],
) -> int:
    """`report` shows the checks and gives the exit status. Under a launcher, rank 0 calls it for everyone."""
    launch = None if local else find_launch(os.environ)
    installation = find_installation(python)
    gpus, events, facts, gaps = read_gpus(_DRIVER_DEADLINE_S)
    gap = next((gap for gap in gaps if gap != NO_DRIVER), None)
    host = Host(dict(os.environ), installation.versions, gpus, events, facts, gap)
    me = introduce(installation, host, launch)
    if not me.backends:
        return report(me.checks)
    address = launch.address if launch else None
    work = functools.partial(carry_out, python=installation.python, host=host, address=address)
    if not launch:
        return report([*me.checks, *_trials(Team([me], work), timeout_s, tell)])
    wait_s = _MEETING_S if timeout_s is None else 3 * timeout_s
    with start_relay(launch, installation.python) as relay:
        try:
            if launch.rank == 0:
                tell(f"Waiting for {launch.size:,} tasks at {launch.address[0]}:{launch.address[1]}.")
            mailbox = Mailbox(launch, relay, wait_s + 30)
            mailbox.put({f"member/{launch.rank}": me})
            if launch.rank > 0:
                return follow(launch.rank, work, mailbox)
            members = mailbox.get([f"member/{rank}" for rank in range(launch.size)], Member, wait_s)
        except LostTouch as lost:
            return report([*me.checks, Check("rendezvous", "problem", str(lost), _MEETING_REMEDY)])
        team = Team([member or me for member in members], work, mailbox, launch.name)
        if absent := [rank for rank, member in enumerate(members) if member is None]:
            finding = f"Within {wait_s:g} s, {name_ranks(absent)} of {launch.size:,} did not arrive."
            status = report([*me.checks, Check("rendezvous", "problem", finding, _MEETING_REMEDY)])
        else:
            status = report([*fold_checks(members), *_trials(team, timeout_s, tell)])
        # Only now may the others leave: a launcher ends every task when the first one fails.
        with contextlib.suppress(LostTouch):
            team.dismiss(status)
        return status


def _trials(team: Team, timeout_s: float | None, tell: Callable[[str], None]) -> Iterator[Check]:
    try:
        for trial in team.trials():
            yield run_trial(team, trial, timeout_s, tell)
    except LostTouch as lost:
        yield Check("rendezvous", "problem", str(lost), "Look at that node's own output, and at whether it is up.")


def introduce(installation: Installation, host: Host, launch: Launch | None) -> Member:
    # A trial takes memory and time on every GPU, which could end a job that is using them.
    busy = [gpu for gpu in host.visible_gpus if in_use(gpu) and installation.devices]
    checks = [_torch(installation, host), *checks_before_training(host), limit_checks.tracing(tracing_gap())]
    suspects = [*risky_settings(host), *IFNAME.values(), "NCCL_IB_HCA", "NCCL_NET"]
    return Member(
        socket.gethostname(),
        (*checks, *([_left_alone(busy)] if busy else [])),
        () if installation.error else installation.backends,
        0 if busy else installation.devices,
        (host.environment.get("CUDA_VISIBLE_DEVICES"), *(gpu.uuid for gpu in host.gpus)),
        {name: host.addresses[name] for name in usable_interfaces(host)},
        source_address(launch.address) if launch else None,
        {name: host.environment[name] for name in suspects if name in host.environment},
    )


def _left_alone(busy: Sequence[Gpu]) -> Check:
    finding = f"NCCL was not tried, so as not to disturb whatever is using {name_gpus(busy)}."
    return Check("trial_nccl", "unknown", finding, "Wait until they are free, or choose with CUDA_VISIBLE_DEVICES.")


def _torch(installation: Installation, host: Host) -> Check:
    python = installation.python
    if installation.lacks_torch:
        remedy = "Activate the job's environment, or name its interpreter with --python."
        return Check("torch", "unknown", f"{python} has no torch, so no collective was tried.", remedy)
    if installation.error:
        finding = f"{python} cannot load torch: {installation.error}."
        return Check("torch", "problem", finding, "Run it with -c 'import torch' to see the whole error.")
    if installation.cuda_error and host.visible_gpus:
        finding = f"torch in {python} cannot start CUDA: {installation.cuda_error}."
        return Check("torch", "problem", finding, "See the driver check, and what nvidia-smi says.")
    if not installation.backends:
        finding = f"torch in {python} was built without gloo and NCCL, so no collective was tried."
        return Check("torch", "unknown", finding, "Install a build with torch.distributed.")
    count = installation.devices
    return Check("torch", "ok", f"{python} loads torch and sees {count or 'no'} GPU{'s' * (count > 1)}.")


def fold_checks(members: Sequence[Member]) -> Iterator[Check]:
    """One result a check for the whole launch: the gravest, and where it was found."""
    found: dict[str, dict[Check, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, member in enumerate(members):
        for check in member.checks:
            found[check.id][check].append(rank)
    for name, results in found.items():
        gravest = min(results, key=lambda check: GRAVITY.index(check.status))
        if len(results[gravest]) == len(members):
            yield gravest
            continue
        lines = [
            f"{_name_members(members, ranks)}: {check.finding}"
            for check, ranks in results.items()
            if check.status == gravest.status
        ]
        finding = "\n".join(lines if len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3:,} more."])
        if name == "versions" and gravest.status == "ok":
            yield Check(name, "warning", f"The nodes differ.\n{finding}", "Give every node the same environment.")
        else:
            yield Check(name, gravest.status, finding, gravest.remedy)


def _name_members(members: Sequence[Member], ranks: Sequence[int]) -> str:
    first, *others = dict.fromkeys(members[rank].host for rank in ranks)
    return f"{name_ranks(ranks)} on {first}" + (f" and {len(others):,} more" if others else "")
