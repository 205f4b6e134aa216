"""Checks of what lies between two GPUs on the PCI bus.

Either setting stalls peer-to-peer copies on some boards and not on others, so these only warn; the trial decides.
"""

import struct
from pathlib import Path

from whyhang.doctor.gpu_checks import name_gpus
from whyhang.doctor.host import Host
from whyhang.model import Check

_DEVICES = Path("sys/bus/pci/devices")
_STANDARD_HEADER_BYTES = 64
_EXTENDED_CAPABILITIES = 0x100
"""Where the list of extended capabilities begins in a device's configuration space."""
_ACS = 0x000D
"""The id of the capability for Access Control Services."""
_ACS_REDIRECTS = 0x1 | 0x4 | 0x8
"""Source validation, request redirect and completion redirect, from linux/pci_regs.h."""
_MEANWHILE = "Until then, if collectives hang: export NCCL_P2P_DISABLE=1"


def _not_needed(name: str, host: Host) -> Check | None:
    if len(host.visible_gpus) < 2:
        return Check(name, "skipped", "Fewer than two GPUs.")
    if host.virtual:
        return Check(name, "skipped", "In a virtual machine this is the hypervisor's business.")
    return None


def iommu(host: Host) -> Check:
    if skipped := _not_needed("iommu", host):
        return skipped
    translated = []
    unknown = []
    for gpu in host.visible_gpus:
        device = _DEVICES / (gpu.bus_id or "unknown")
        entries = host.names_in(device)
        kind = host.read(device / "iommu_group/type")
        if kind in ("DMA", "DMA-FQ"):
            translated.append(gpu)
        elif not entries or ("iommu_group" in entries and kind is None):
            unknown.append(gpu)
    if translated:
        finding = f"The IOMMU translates for {name_gpus(translated)}, which can stall or corrupt peer-to-peer copies."
        return Check("iommu", "warning", finding, remedy=f"Boot with iommu=pt, or switch the IOMMU off. {_MEANWHILE}")
    if unknown:
        finding = f"sysfs does not show the IOMMU's mode for {name_gpus(unknown)}."
        return Check("iommu", "unknown", finding, remedy="sudo dmesg | grep -i iommu")
    return Check("iommu", "ok", "The IOMMU is off, or passes the GPUs' traffic through.")


def acs(host: Host) -> Check:
    if skipped := _not_needed("acs", host):
        return skipped
    devices = [host.root / _DEVICES / (gpu.bus_id or "unknown") for gpu in host.visible_gpus]
    # sysfs nests each device under the bridges that lead to it.
    bridges = {above for device in devices for above in device.resolve().parents if above.name.count(":") == 2}
    controls = {bridge.name: _acs_control(bridge / "config") for bridge in sorted(bridges)}
    if on := [name for name, control in controls.items() if control and control & _ACS_REDIRECTS]:
        where = on[0]
        if len(on) > 1:
            where += f" and {len(on) - 1} more"
        finding = f"ACS on PCI bridge {where} sends GPU-to-GPU traffic through the CPU, which slows or stalls it."
        return Check("acs", "warning", finding, remedy=f"Switch ACS off in the BIOS. {_MEANWHILE}")
    if None in controls.values() or not all(device.exists() for device in devices):
        remedy = "sudo lspci -vvv | grep ACSCtl    # SrcValid+ means that it is on"
        return Check("acs", "unknown", "The settings of the PCI bridges may not be read here.", remedy=remedy)
    return Check("acs", "ok", "ACS is off on every PCI bridge above the GPUs.")


def _acs_control(path: Path) -> int | None:
    """Return a bridge's ACS control register: 0 if it has no ACS, and None if we cannot see."""
    try:
        # Reading configuration space is slow, and upsets some devices: touch only the words that we need.
        with path.open("rb", buffering=0) as config:
            config.seek(_STANDARD_HEADER_BYTES)
            if not config.read(4):  # Only root may read past the standard header.
                return None
            offset = _EXTENDED_CAPABILITIES
            seen = set()
            while offset >= _EXTENDED_CAPABILITIES and offset not in seen:
                seen.add(offset)
                config.seek(offset)
                header, _, control = struct.unpack("<IHH", config.read(8).ljust(8, b"\0"))
                if header & 0xFFFF == _ACS:
                    return int(control)
                offset = header >> 20 & 0xFFC
    except OSError:
        return None
    return 0
