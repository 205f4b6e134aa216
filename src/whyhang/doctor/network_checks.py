"""Checks of the network interfaces and InfiniBand ports, and of the settings that choose among them."""

import re
from collections.abc import Iterable

from whyhang.doctor.host import Host
from whyhang.model import Check

IFNAME = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_SOCKET_IFNAME"}
_OF_CONTAINERS = re.compile(r"docker|br-|virbr|cni|cali|flannel|lxc|podman")
_MAX_LISTED_INTERFACES = 6


def nccl_selects(setting: str, names: Iterable[str]) -> list[str]:
    """Return the names that one of NCCL's lists selects.

    The list holds prefixes. A leading `^` excludes them, and `=` asks for whole names.
    """
    excludes = setting.startswith("^")
    is_exact = setting.removeprefix("^").startswith("=")
    entries = tuple(entry.partition(":")[0] for entry in setting.lstrip("^=").split(",") if entry)
    selected = []
    for name in names:
        is_listed = name in entries if is_exact else name.startswith(entries)
        if is_listed != excludes:
            selected.append(name)
    return selected


def usable_interfaces(host: Host) -> list[str]:
    """Return the interfaces that could lead to another node, the bridges of containers last."""
    names = [name for name in host.addresses if name != "lo" and _is_up(host, name)]
    routable = [name for name in names if not host.addresses[name].startswith("fe80:")]
    return sorted(routable, key=lambda name: (bool(_OF_CONTAINERS.match(name)), name))


def _is_up(host: Host, name: str) -> bool:
    """Whether an interface is up.

    `operstate` follows the carrier by up to a second, so a container that has just started can still say down.
    """
    folder = f"sys/class/net/{name}"
    return host.read(f"{folder}/carrier") == "1" or host.read(f"{folder}/operstate") not in ("down", "lowerlayerdown")


def _fault(host: Host, variable: str, value: str) -> str | None:
    """Return what is wrong with a variable that chooses interfaces, as the rest of a sentence."""
    if variable == IFNAME["nccl"]:
        names = nccl_selects(value, host.addresses)
        if not names:
            return "matches no interface that has an address"
        return None if any(_is_up(host, name) for name in names) else "matches only interfaces that are down"
    for name in value.split(","):
        if name not in host.addresses:
            exists = name in host.names_in("sys/class/net")
            return f"names {name}, which {'has no address' if exists else 'is not an interface of this machine'}"
        if not _is_up(host, name):
            return f"names {name}, which is down"
    return None


def interfaces(host: Host) -> Check:
    usable = usable_interfaces(host)
    listed = [f"{name} ({host.addresses[name].partition('/')[0]})" for name in usable[:_MAX_LISTED_INTERFACES]]
    if len(usable) > _MAX_LISTED_INTERFACES:
        listed.append("...")
    choice = f"Up: {', '.join(listed)}." if usable else "Only loopback is up."
    settings = {}
    faults = {}
    for variable in IFNAME.values():
        value = host.setting(variable)
        if not value:
            continue
        settings[variable] = value
        if fault := _fault(host, variable, value):
            faults[variable] = fault
    if faults:
        finding = " ".join(f"{variable}={settings[variable]} {fault}." for variable, fault in faults.items())
        remedy = f"Unset {' and '.join(faults)}, or name an interface that is up."
        return Check("interfaces", "problem", f"{finding} {choice}", remedy=remedy)
    return Check("interfaces", "ok", " ".join([choice, *(f"{name}={value}." for name, value in settings.items())]))


def infiniband_switch(host: Host) -> str | None:
    """Return the settings that keep NCCL off InfiniBand. A plug-in may ignore NCCL_IB_DISABLE, as HPC-X's does."""
    if (host.setting("NCCL_NET") or "").lower() == "socket":
        return "NCCL_NET=Socket"
    if host.setting("NCCL_IB_DISABLE") == "1" and (host.setting("NCCL_NET_PLUGIN") or "").lower() == "none":
        return "NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none"
    return None


def infiniband(host: Host) -> Check:
    check = _infiniband(host)
    if check.status not in ("problem", "warning") or host.setting("NCCL_IB_DISABLE") != "1":
        return check
    finding = f"{check.finding} This matters only with a network plug-in that ignores NCCL_IB_DISABLE=1, like HPC-X's."
    return Check("infiniband", "warning", finding, remedy="To rule InfiniBand out, set NCCL_NET=Socket.")


def _infiniband(host: Host) -> Check:
    devices = host.names_in("sys/class/infiniband")
    if not devices:
        return Check("infiniband", "skipped", "No InfiniBand or RoCE device.")
    if switch := infiniband_switch(host):
        return Check("infiniband", "skipped", f"Switched off by {switch}.")
    setting = host.setting("NCCL_IB_HCA")
    chosen = nccl_selects(setting, devices) if setting else devices
    if not chosen:
        finding = f"NCCL_IB_HCA={setting} matches none of {', '.join(devices)}."
        return Check("infiniband", "problem", finding, remedy="Unset NCCL_IB_HCA, or name some of these devices.")
    states = {
        f"{device}:{port}": host.read(f"sys/class/infiniband/{device}/ports/{port}/state")
        for device in chosen
        for port in host.names_in(f"sys/class/infiniband/{device}/ports")
    }
    if not states or None in states.values():
        return Check("infiniband", "unknown", "The state of the ports cannot be read.", remedy="ibstat")
    down = {
        port: state.partition(": ")[2] or state for port, state in states.items() if state and "ACTIVE" not in state
    }
    if not down:
        return Check("infiniband", "ok", f"Every port is active: {', '.join(states)}.")
    finding = f"Not active: {', '.join(f'{port} ({state})' for port, state in down.items())}."
    remedy = "If they should be in use, have the cables and the subnet manager looked at (ibstat)."
    # Many machines have ports that were never cabled, and NCCL passes over them.
    if len(down) < len(states):
        return Check(
            "infiniband", "warning", f"{finding} NCCL will use the other {len(states) - len(down)}.", remedy=remedy
        )
    return Check("infiniband", "problem" if setting else "warning", f"{finding} NCCL is left with TCP.", remedy=remedy)
