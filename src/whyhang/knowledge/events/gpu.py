"""What the kernel, the driver and nvidia-smi say of the GPUs, live or in a paste."""

from whyhang.knowledge.events import EventType, FailureEventType, LinePattern, SignalType, Source, Tier
from whyhang.knowledge.faults import BUS_ID, XID_OFF_THE_BUS
from whyhang.knowledge.next_steps import TAKE_STACKS
from whyhang.knowledge.words import Words
from whyhang.model import Event

# NVIDIA's driver reports an error, by its code in `knowledge/faults.py`.
XID = EventType(
    name="xid",
    patterns=(LinePattern(Source.KERNEL, rf"Xid \((?:PCI:)?{BUS_ID}[^)]{{0,20}}\): <code>,", cues=("NVRM",)),),
    added_fields=("age_s",),
    names_gpu=True,
    outlasts_restart=True,
)

# The driver has lost a GPU.
GPU_LOST = EventType(
    name="gpu_lost",
    patterns=(
        LinePattern(
            Source.KERNEL,
            rf"GPU (?:at )?{BUS_ID}(?:: GPU| NVRM:[^\n]{{0,80}}[\s\S]{{0,120}}?)? (?:has )?fallen off the bus",
            cues=("NVRM",),
        ),
        LinePattern(Source.KERNEL, rf"The NVIDIA GPU {BUS_ID}[\s\S]{{0,300}}?fallen off the bus", cues=("NVRM",)),
        LinePattern(
            Source.KERNEL,
            rf"Unable to determine the device handle for (?:GPU|gpu) (?:\d{{1,2}}:\s)?{BUS_ID}",
            cues=("device handle", "GPU is lost"),
        ),
    ),
    added_fields=("age_s", "index"),
    names_gpu=True,
    outlasts_restart=True,
)

# A GPU of the job has a fault that a restart does not mend.
GPU_FAULT = SignalType(
    name="gpu_fault",
    cause="gpu_fault",
    shows="end",
    tier=Tier.HARDWARE_FAULT,
    position=10,
    of_the_machine=True,
    quotes=(XID, GPU_LOST),
    words=Words(
        summary=(
            "{% if event.bus_id %}GPU {{ event.bus_id }}{% else %}A GPU{% endif %}"
            "{% if hosts %} on {{ hosts }}{% endif %} "
            '{% if event.code %}{{ parts | join("; ") }} (Xid {{ event.code }})'
            "{% else %}is lost to the driver{% endif %}.{% if ranks %} It is used by {{ ranks }}.{% endif %}"
        )
    ),
)

# A GPU has a fault that a program can cause, or it is not known to be the job's.
GPU_TROUBLE = SignalType(
    name="gpu_trouble",
    cause="gpu_fault",
    shows="nothing",
    tier=Tier.HINT,
    position=10,
    firm=False,
    of_the_machine=True,
)

# The IOMMU refuses a GPU's transfers.
IOMMU_FAULT = FailureEventType(
    name="iommu_fault",
    patterns=(
        LinePattern(
            Source.KERNEL, rf"nvidia {BUS_ID}: (?:AMD-Vi: )?Event logged \[IO_PAGE_FAULT", cues=("IO_PAGE_FAULT",)
        ),
    ),
    names_gpu=True,
    outlasts_restart=True,
    cause="transport",
    shows="wait",
    counts="always",
    tier=Tier.HARDWARE_FAULT,
    position=20,
    of_the_machine=True,
    words=Words(
        summary=(
            "The IOMMU refuses transfers of GPU {{ event.bus_id }}, so peer-to-peer (P2P) traffic between GPUs does "
            "not arrive."
        ),
        next_steps=[
            "Confirm by rerunning with NCCL_P2P_DISABLE=1.",
            "Then turn off the IOMMU and PCI ACS in the BIOS, or boot with iommu=pt.",
        ],
    ),
)

# The IOMMU refuses a device's transfers. These lines name no driver, so they count only for a bus id that other lines
# show to be a GPU's, and then become an `IOMMU_FAULT`.
DMA_FAULT = EventType(
    name="dma_fault",
    patterns=(
        LinePattern(Source.KERNEL, rf"Event logged \[IO_PAGE_FAULT device={BUS_ID}", cues=("IO_PAGE_FAULT",)),
        LinePattern(Source.KERNEL, rf"DMAR: \[DMA [^\]]{{1,40}}\] Request device \[{BUS_ID}\]", cues=("DMAR: [DMA",)),
    ),
    outlasts_restart=True,
)

# AMD's driver reset a GPU.
GPU_RESET = FailureEventType(
    name="gpu_reset",
    patterns=(
        LinePattern(Source.KERNEL, rf"amdgpu {BUS_ID}: (?:amdgpu: )?GPU reset begin", cues=("GPU reset begin",)),
    ),
    outlasts_restart=True,
    cause="gpu_fault",
    shows="end",
    counts="always",
    tier=Tier.HOST_TROUBLE,
    position=10,
    firm=False,
    of_the_machine=True,
    words=Words(
        summary="The amdgpu driver reset GPU {{ event.bus_id }}.",
        next_steps=[
            (
                "If it is always this GPU, suspect it. If not, rerun with AMD_SERIALIZE_KERNEL=3 to find a kernel "
                "that never ends."
            ),
            "Check that the time of this line (`dmesg -T`) falls within the job.",
        ],
    ),
)

# The two rows of one GPU in nvidia-smi's table, with or without the table's rules.
GPU = EventType(
    name="gpu",
    patterns=(
        LinePattern(
            Source.INVENTORY,
            r"(?<![\w.:/])(?P<index>\d{1,2})\s{1,6}(?P<name>[A-Z][\w.\s()-]{2,40}?)\s{1,40}O(?:n|ff) \|? "
            rf"{BUS_ID}\s[\s\S]{{0,200}}?(?:<power>W|N/A|ERR!) / (?:<limit>W|N/A)"
            r" \|? <used>MiB / <total>MiB \|? <busy>%",
            cues=("NVIDIA-SMI", "MiB / MiB"),
        ),
    ),
    shows_gpu_use=True,
    names_gpu=True,
    outlasts_restart=True,
)

# One GPU is idle while others are busy. A healthy job can read the same.
IDLE_GPU = SignalType(
    name="idle_gpu",
    cause="rank_stuck",
    shows="nothing",
    tier=Tier.PROCESS_STATE,
    position=60,
    firm=False,
    quotes=(GPU,),
    words=Words(
        summary=(
            "GPU {{ event.index }} is idle at 0% while {{ number }} others read 100%, as GPUs do that wait in NCCL. "
            "The process on GPU {{ event.index }} is the suspect; a GPU's number is not a rank."
        ),
        next_steps=[TAKE_STACKS],
    ),
)

# The GPUs are busy at low power, as they are while they wait in NCCL. A healthy job can read the same.
SPINNING_GPUS = SignalType(
    name="spinning_gpus",
    cause="unknown",
    shows="nothing",
    tier=Tier.PROCESS_STATE,
    position=70,
    firm=False,
    words=Words(
        summary="{{ number }} GPUs read 100% at low power, as GPUs do that wait in NCCL.", next_steps=[TAKE_STACKS]
    ),
)


def xid_of(event: Event) -> int:
    """Return the code of an `XID` or a `GPU_LOST`. A GPU that is lost counts as one that has fallen off the bus."""
    if GPU_LOST.matches(event):
        return XID_OFF_THE_BUS
    return event.number("code") or 0
