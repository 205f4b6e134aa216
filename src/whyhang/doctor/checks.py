"""The passive checks: they read the machine and start nothing."""

from collections.abc import Mapping, Sequence

from whyhang.doctor import bus_checks, gpu_checks, limit_checks, network_checks, settings_check
from whyhang.doctor.host import Host
from whyhang.model import Check, Event, Gpu

GRAVITY = ("problem", "warning", "unknown", "ok", "skipped")
"""The statuses of a check, gravest first."""

_VALID_WHILE_TRAINING = (
    gpu_checks.versions,
    gpu_checks.driver,
    gpu_checks.xid,
    gpu_checks.geforce,
    bus_checks.iommu,
    bus_checks.acs,
    limit_checks.shm,
    limit_checks.memlock,
    network_checks.interfaces,
    network_checks.infiniband,
    settings_check.settings,
)


def checks_before_training(host: Host) -> tuple[Check, ...]:
    """Return the results of all the passive checks, for a machine that should be idle."""
    results = [check(host) for check in _VALID_WHILE_TRAINING]
    return (*results, gpu_checks.holders(host))


def checks_for_hang(
    environment: Mapping[str, str],
    versions: Mapping[str, str],
    gpus: Sequence[Gpu],
    events: Sequence[Event],
    facts: Mapping[str, str],
) -> tuple[Check, ...]:
    """Return what bears on a `transport` or `gpu_fault` diagnosis of a job on this machine, the gravest first."""
    host = Host(environment=environment, versions=versions, gpus=gpus, events=events, facts=facts)
    results = [check(host) for check in _VALID_WHILE_TRAINING]
    found = [result for result in results if result.status != "skipped"]
    return tuple(sorted(found, key=lambda check: GRAVITY.index(check.status)))
