"""Each passive check, on sysfs and procfs trees of a good and a bad machine."""

import os
import struct
from dataclasses import replace

import pytest

from whyhang.doctor import limit_checks
from whyhang.doctor.checks import checks_before_training, checks_for_hang
from whyhang.doctor.host import Host
from whyhang.doctor.network_checks import nccl_selects
from whyhang.model.evidence import Event, Gap, Gpu

BUS_IDS = ("0000:3b:00.0", "0000:5e:00.0")
BRIDGE = "sys/devices/pci0000:00/0000:00:01.0"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def bridge_config(acs_control):
    """Error reporting at 0x100, which points to ACS at 0x148."""
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x0001 | 1 << 16 | 0x148 << 20)
    struct.pack_into("<IHH", config, 0x148, 0x000D | 1 << 16, 0x5F, acs_control)
    return bytes(config)


def limits(memlock):
    return f"Max open files            1024   4096   files\nMax locked memory         {memlock}   {memlock}   bytes\n"


def shm_of(monkeypatch, free_mib, total_mib):
    """The size of a file system is not in any file, and a real mount needs root."""
    space = os.statvfs_result((4096, 4096, total_mib * 256, free_mib * 256, free_mib * 256, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: space)


@pytest.fixture
def good(tmp_path, monkeypatch):
    write(tmp_path, {
        "proc/cpuinfo": "processor\t: 0\nflags\t\t: fpu sse2 avx2\n",
        "proc/self/limits": limits("unlimited"),
        "dev/kmsg": "",
        f"{BRIDGE}/config": bridge_config(0),
        "sys/kernel/iommu_groups/7/type": "identity\n",
        "sys/class/net/eth0/operstate": "up\n",
        "sys/class/net/eth1/operstate": "down\n",
        "sys/class/net/eth2/operstate": "up\n",
        "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
        "sys/class/infiniband/mlx5_1/ports/1/state": "4: ACTIVE\n",
    })  # fmt: skip
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    for bus_id in BUS_IDS:
        device = tmp_path / BRIDGE / bus_id
        write(device, {"config": bytes(4096)})
        (device / "iommu_group").symlink_to(tmp_path / "sys/kernel/iommu_groups/7")
        (tmp_path / "sys/bus/pci/devices" / bus_id).symlink_to(device)
    shm_of(monkeypatch, 60_000, 64_000)
    return Host(
        versions={"python": "3.11.9", "torch": "2.4.0+cu121", "cuda": "12.1", "nccl": "2.20.5"},
        gpus=[Gpu(n, "NVIDIA GeForce RTX 4090", f"GPU-{n}abc", bus_id) for n, bus_id in enumerate(BUS_IDS)],
        facts={"driver": "550.54.14", "cuda_driver": "12.4"},
        addresses={"lo": "127.0.0.1/8", "eth0": "10.0.0.5/24", "eth1": "10.1.0.5/24"},
        root=tmp_path,
    )


@pytest.fixture
def bad(good, monkeypatch):
    write(good.root, {
        "proc/self/limits": limits(65536),
        "proc/4242/stat": "4242 (python (2)) S 1 4242 4242 0",
        f"{BRIDGE}/config": bridge_config(0x1D),
        "sys/kernel/iommu_groups/7/type": "DMA-FQ\n",
        "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
    })  # fmt: skip
    shm_of(monkeypatch, 64, 64)
    return replace(
        good,
        environment={"NCCL_SOCKET_IFNAME": "ens", "NCCL_IB_HCA": "=mlx5_1:1", "CUDA_LAUNCH_BLOCKING": "1"},
        versions={**good.versions, "torch": "1.8.1"},
        gpus=[good.gpus[0], Gpu(1, "NVIDIA GeForce RTX 4090", bus_id=BUS_IDS[1], pids=(4242, 77))],
        events=[Event("xid", "", values={"code": "79", "bus_id": BUS_IDS[1], "age_s": "300"})],
        facts={"driver": "470.42.01", "cuda_driver": "11.4"},
    )


def check(name, host, **changes):
    return next(check for check in checks_before_training(replace(host, **changes)) if check.id == name)


FAULTS = {
    "versions": ("warning", "waits for ever"),
    "driver": ("problem", "470.42.01 is too old for CUDA 12.1, which needs 525.60.13"),
    "xid": ("problem", "Xid 79 on GPU 1, 5 min ago"),
    "geforce": ("warning", "2 x NVIDIA GeForce RTX 4090"),
    "iommu": ("warning", "translates for GPUs 0,1"),
    "acs": ("warning", "bridge 0000:00:01.0"),
    "shm": ("warning", "64 MiB free"),
    "memlock": ("warning", "64 KiB"),
    "interfaces": ("problem", "NCCL_SOCKET_IFNAME=ens matches no interface"),
    "infiniband": ("problem", "mlx5_1:1 (DOWN)"),
    "settings": ("warning", "CUDA_LAUNCH_BLOCKING=1"),
    "gpu_holders": ("warning", "GPU 1 held by pid 77, pid 4242 (python (2), orphaned)"),
}


def test_a_good_machine_passes_every_check(good):
    assert {check.id: check.status for check in checks_before_training(good)} == dict.fromkeys(FAULTS, "ok")
    assert "ruled out" in check("driver", good).finding


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_machine_fails_every_check_with_a_remedy(bad, name):
    result, (status, words) = check(name, bad), FAULTS[name]
    assert result.status == status and words in result.finding and result.remedy


def test_what_may_not_be_read_is_unknown(good):
    write(good.root, {f"{BRIDGE}/config": bytes(64)})  # All that the kernel gives to anyone but root.
    hidden = (
        "dev/kmsg",
        "proc/self/limits",
        "sys/kernel/iommu_groups/7/type",
        "sys/class/infiniband/mlx5_0/ports/1/state",
    )
    for name in hidden:
        (good.root / name).unlink()
    unknown = {check.id for check in checks_before_training(good) if check.status == "unknown" and check.remedy}
    assert unknown == {"acs", "xid", "memlock", "iommu", "infiniband"}


def test_a_virtual_machine_and_a_single_gpu_are_not_blamed_for_the_bus(bad):
    for name in ("iommu", "acs", "geforce"):
        assert check(name, bad, environment={"CUDA_VISIBLE_DEVICES": "GPU-0a"}).status == "skipped"
    write(bad.root, {"proc/cpuinfo": "flags\t\t: fpu hypervisor avx2\n"})
    assert check("iommu", bad).status == check("acs", bad).status == "skipped"


def test_a_list_of_capabilities_that_loops_ends(good):
    write(good.root, {f"{BRIDGE}/config": bytes(256) + struct.pack("<I", 0x0001 | 0x100 << 20) + bytes(3836)})
    assert check("acs", good).status == "ok"


@pytest.mark.parametrize(
    ("cuda", "facts", "status", "words"),
    [
        ("12.8", {"driver": "535.54.03", "cuda_driver": "12.2"}, "ok", "same major version"),
        ("12.1", {"driver": "470.42.01", "cuda_driver": "12.1"}, "ok", "ruled out"),  # Forward compatibility.
        ("10.1.243", {"driver": "418.39"}, "ok", "ruled out"),
        ("10.2", {"driver": "418.39", "cuda_driver": "10.1"}, "problem", "needs 440.33"),
        ("14.0", {"driver": "580.65.06", "cuda_driver": "13.0"}, "problem", "too old"),
        ("14.0", {"driver": "580.65.06"}, "unknown", "not known"),
        ("12.1", {}, "skipped", "No NVIDIA driver"),
    ],
)
def test_the_driver_against_the_runtime(good, cuda, facts, status, words):
    result = check("driver", good, versions={"cuda": cuda}, facts=facts)
    assert result.status == status and words in result.finding


def test_a_driver_upgraded_without_a_reboot_is_a_problem(good):
    gap = Gap("GPU state", 'NVML says "RM has detected an NVML/RM version mismatch."', kind="driver_mismatch")
    assert check("driver", good, gpu_gap=gap).remedy == "Reboot the machine."


@pytest.mark.parametrize(("code", "status"), [("13", "warning"), ("45", "ok"), ("74", "problem"), ("119", "problem")])
def test_an_xid_is_judged_by_its_code(good, code, status):
    assert check("xid", good, events=[Event("xid", "", values={"code": code, "bus_id": BUS_IDS[0]})]).status == status


@pytest.mark.parametrize(
    ("value", "fault"),
    [("nosuch0", "is not an interface"), ("eth0,eth1", "eth1, which is down"), ("eth2", "has no address")],
)
def test_gloo_needs_every_interface_that_it_is_given(good, value, fault):
    result = check("interfaces", good, environment={"GLOO_SOCKET_IFNAME": value})
    assert result.status == "problem" and fault in result.finding and "GLOO_SOCKET_IFNAME" in result.remedy


@pytest.mark.parametrize("variable", ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
@pytest.mark.parametrize("state", ["down", "lowerlayerdown"])
@pytest.mark.parametrize(("carrier", "status", "listed"), [("1", "ok", True), ("0", "problem", False)])
def test_a_link_that_has_only_just_come_up_is_up(good, variable, state, carrier, status, listed):
    write(good.root, {"sys/class/net/eth1/operstate": f"{state}\n", "sys/class/net/eth1/carrier": f"{carrier}\n"})
    result = check("interfaces", good, environment={variable: "eth1"})
    assert (result.status, "eth1 (10.1.0.5)" in result.finding) == (status, listed)


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("eth", "eth1 eth10"), ("=eth1", "eth1"), ("^eth,lo", "ib0"), ("^=eth1,lo", "eth10 ib0"), ("ib,x", "ib0")],
)
def test_nccl_s_lists(setting, chosen):
    assert nccl_selects(setting, ["lo", "eth1", "eth10", "ib0"]) == chosen.split()


def test_nccl_s_own_file_counts_unless_the_environment_overrides_it(good):
    write(good.root, {"etc/nccl.conf": "# ours\nNCCL_SOCKET_IFNAME=bond0\n"})
    assert check("interfaces", good).status == "problem"
    assert check("interfaces", good, environment={"NCCL_SOCKET_IFNAME": "eth"}).status == "ok"


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({"NCCL_NET": "Socket"}, ("skipped", "ok")),
        ({"NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}, ("skipped", "ok")),
        ({"NCCL_IB_DISABLE": "1"}, ("warning", "warning")),
    ],
)
def test_infiniband_is_checked_while_a_plug_in_may_still_use_it(bad, settings, statuses):
    environment = bad.environment | settings
    assert tuple(check(name, bad, environment=environment).status for name in ("infiniband", "memlock")) == statuses


def test_a_spare_port_is_only_a_warning(bad):
    assert check("infiniband", bad, environment={}).status == "warning"


@pytest.mark.parametrize(("devices", "status"), [("1,0", "ok"), ("", "ok"), ("0,0", "problem"), ("3,4", "problem")])
def test_visible_devices_must_exist(good, devices, status):
    assert check("settings", good, environment={"CUDA_VISIBLE_DEVICES": devices}).status == status


def test_tracing_rights():
    denied = limit_checks.tracing(Gap("Stacks", "Yama forbids tracing", "Start the job with `whyhang run`."))
    assert (denied.status, denied.remedy) == ("warning", "Start the job with `whyhang run`.")
    assert limit_checks.tracing(None).status == "ok"


def test_a_hang_gets_the_checks_that_bear_on_it_the_gravest_first(bad):
    checks = checks_for_hang({}, bad.versions, bad.gpus, bad.events, {"driver": "550.54.14"})
    assert (checks[0].id, checks[0].status) == ("xid", "problem")
    assert any("ruled out" in check.finding for check in checks)
    assert all(check.id != "gpu_holders" and check.status != "skipped" for check in checks)
