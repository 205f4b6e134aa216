"""The whole of `whyhang doctor`: this machine's checks, the meeting with other nodes, and the trials."""

import functools
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from whyhang.collect.gpu import read_gpus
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
from whyhang.knowledge.devices import NO_DRIVER
from whyhang.model import Check, Gpu
from whyhang.model.debugging import suppressed
from whyhang.model.ranks import name_ranks

_DRIVER_DEADLINE_S = 30
_MEETING_S = 120
"""How long to wait for the other nodes' doctors, unless --timeout is given."""
_TIMEOUTS_PER_MEETING = 3
_RELAY_START_S = 30
"""How much longer than that the relay may take to reach the store."""
_MAX_LINES = 4
"""The most lines in the folded finding of one check."""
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
    """Run the checks and the trials, and return the exit status.

    `report` shows the checks and gives that status. Under a launcher, rank 0 calls it for everyone.
    """
    launch = None if local else find_launch(os.environ)
    installation = find_installation(python)
    host = _read_host(installation)
    me = introduce(installation, host, launch)
    if not me.backends:
        return report(me.checks)
    address = launch.address if launch else None
    work = functools.partial(carry_out, python=installation.python, host=host, address=address)
    if not launch:
        return report([*me.checks, *_trials(Team([me], work), timeout_s, tell)])
    wait_s = _MEETING_S if timeout_s is None else _TIMEOUTS_PER_MEETING * timeout_s
    with start_relay(launch, installation.python) as relay:
        try:
            if launch.rank == 0:
                master, port = launch.address
                tell(f"Waiting for {launch.size:,} tasks at {master}:{port}.")
            mailbox = Mailbox(launch, relay, wait_s + _RELAY_START_S)
            mailbox.put({f"member/{launch.rank}": me})
            if launch.rank > 0:
                return follow(launch.rank, work, mailbox)
            members = mailbox.get([f"member/{rank}" for rank in range(launch.size)], Member, wait_s)
        except LostTouch as lost:
            return report([*me.checks, Check("rendezvous", "problem", str(lost), remedy=_MEETING_REMEDY)])
        team = Team([member or me for member in members], work, mailbox=mailbox, name=launch.name)
        if absent := [rank for rank, member in enumerate(members) if member is None]:
            finding = f"Within {wait_s:g} s, {name_ranks(absent)} of {launch.size:,} did not arrive."
            status = report([*me.checks, Check("rendezvous", "problem", finding, remedy=_MEETING_REMEDY)])
        else:
            status = report([*fold_checks(members), *_trials(team, timeout_s, tell)])
        # Only now may the others leave: a launcher ends every task when the first one fails.
        with suppressed(LostTouch):
            team.dismiss(status)
        return status


def _read_host(installation: Installation) -> Host:
    found = read_gpus(_DRIVER_DEADLINE_S)
    return Host(
        environment=dict(os.environ),
        versions=installation.versions,
        gpus=found.gpus,
        events=found.events,
        facts=found.facts,
        gpu_gap=next((gap for gap in found.gaps if gap != NO_DRIVER), None),
    )


def _trials(team: Team, timeout_s: float | None, tell: Callable[[str], None]) -> Iterator[Check]:
    try:
        for trial in team.trials():
            yield run_trial(team, trial, timeout_s=timeout_s, tell=tell)
    except LostTouch as lost:
        yield Check(
            "rendezvous", "problem", str(lost), remedy="Look at that node's own output, and at whether it is up."
        )


def introduce(installation: Installation, host: Host, launch: Launch | None) -> Member:
    """Return what this doctor tells the others of its machine."""
    # A trial takes memory and time on every GPU, which could end a job that is using them.
    busy = [gpu for gpu in host.visible_gpus if in_use(gpu) and installation.devices]
    checks = [_torch(installation, host), *checks_before_training(host), limit_checks.tracing(tracing_gap())]
    if busy:
        checks.append(_left_alone(busy))
    suspects = [*risky_settings(host), *IFNAME.values(), "NCCL_IB_HCA", "NCCL_NET"]
    return Member(
        host=socket.gethostname(),
        checks=tuple(checks),
        backends=() if installation.error else installation.backends,
        devices=0 if busy else installation.devices,
        view=(host.environment.get("CUDA_VISIBLE_DEVICES"), *(gpu.uuid for gpu in host.gpus)),
        interfaces={name: host.addresses[name] for name in usable_interfaces(host)},
        source=source_address(launch.address) if launch else None,
        suspects={name: host.environment[name] for name in suspects if name in host.environment},
    )


def _left_alone(busy: Sequence[Gpu]) -> Check:
    finding = f"NCCL was not tried, so as not to disturb whatever is using {name_gpus(busy)}."
    return Check(
        "trial_nccl", "unknown", finding, remedy="Wait until they are free, or choose with CUDA_VISIBLE_DEVICES."
    )


def _torch(installation: Installation, host: Host) -> Check:
    python = installation.python
    if installation.lacks_torch:
        remedy = "Activate the job's environment, or name its interpreter with --python."
        return Check("torch", "unknown", f"{python} has no torch, so no collective was tried.", remedy=remedy)
    if installation.error:
        finding = f"{python} cannot load torch: {installation.error}."
        return Check("torch", "problem", finding, remedy="Run it with -c 'import torch' to see the whole error.")
    if installation.cuda_error and host.visible_gpus:
        finding = f"torch in {python} cannot start CUDA: {installation.cuda_error}."
        return Check("torch", "problem", finding, remedy="See the driver check, and what nvidia-smi says.")
    if not installation.backends:
        finding = f"torch in {python} was built without gloo and NCCL, so no collective was tried."
        return Check("torch", "unknown", finding, remedy="Install a build with torch.distributed.")
    noun = "GPUs" if installation.devices > 1 else "GPU"
    return Check("torch", "ok", f"{python} loads torch and sees {installation.devices or 'no'} {noun}.")


def fold_checks(members: Sequence[Member]) -> Iterator[Check]:
    """Yield one result of each check for the whole launch: the gravest, and where it was found."""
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
        if len(lines) > _MAX_LINES:
            shown = lines[: _MAX_LINES - 1]
            lines = [*shown, f"and {len(lines) - len(shown):,} more."]
        finding = "\n".join(lines)
        if name == "versions" and gravest.status == "ok":
            yield Check(
                name, "warning", f"The nodes differ.\n{finding}", remedy="Give every node the same environment."
            )
        else:
            yield Check(name, gravest.status, finding, remedy=gravest.remedy)


def _name_members(members: Sequence[Member], ranks: Sequence[int]) -> str:
    first, *others = dict.fromkeys(members[rank].host for rank in ranks)
    hosts = f"{first} and {len(others):,} more" if others else first
    return f"{name_ranks(ranks)} on {hosts}"
