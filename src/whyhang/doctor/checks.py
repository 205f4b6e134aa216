"""The passive checks: they read the machine and start nothing."""

from collections.abc import Mapping, Sequence

from whyhang.doctor import bus_checks, gpu_checks, limit_checks, network_checks, settings_check
from whyhang.doctor.host import Host
from whyhang.model import Check, Event, Gpu

GRAVITY = ("problem", "warning", "unknown", "ok", "skipped")

_OF_ANY_TIME = (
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
    return (*(check(host) for check in _OF_ANY_TIME), gpu_checks.holders(host))


def checks_for_hang(
    environment: Mapping[str, str],
    versions: Mapping[str, str],
    gpus: Sequence[Gpu],
    events: Sequence[Event],
    facts: Mapping[str, str],
) -> tuple[Check, ...]:
    """What bears on a `transport` or `gpu_fault` diagnosis of a job on this machine, the gravest first."""
    host = Host(environment, versions, gpus, events, facts)
    found = [result for check in _OF_ANY_TIME if (result := check(host)).status != "skipped"]
    return tuple(sorted(found, key=lambda check: GRAVITY.index(check.status)))
