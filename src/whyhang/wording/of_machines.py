"""GPUs, links and hosts: the causes `gpu_fault` and `transport`, and ranks that cannot reach each other."""

from whyhang.knowledge.next_steps import ALL_LOGS, SAME_JOB, TAKE_STACKS
from whyhang.knowledge.words import Words

REPAIRS = {
    "restart": "Restart the job. If it comes back on any GPU, suspect a kernel: rerun with CUDA_LAUNCH_BLOCKING=1.",
    "reset": "Reset the GPU (`nvidia-smi --gpu-reset`) or reboot. If it comes back, take the node out of service.",
    "reboot": "Reboot the host, and check that GPU's power, cooling and PCIe seating. Until then, run on other nodes.",
    "nvlink": "Check `nvidia-smi nvlink --errorcounters`, reset the GPUs, and run on other nodes if it comes back.",
}
_XIDS = {
    "off_the_bus": "has fallen off the bus",
    "double_bit": "had a double-bit ECC error",
    "uncontained": "had an uncontained memory error",
    "unrecovered": "had an unrecovered ECC error",
    "remap": "failed to remap a bad memory row",
    "nvlink": "had an NVLink error",
    "gsp": "has GSP firmware that does not answer",
    "controller": "has a halted micro-controller",
    "context_switch": "timed out in a context switch",
    "initialisation": "failed to initialise",
    "contained": "had a contained memory error",
    "stopped": "stopped processing",
    "exception": "raised an exception in a kernel",
    "page_fault": "had a memory page fault",
    "command_stream": "was sent a corrupt command stream",
}
_INTERFACE = "Name the interface that joins the nodes, as in NCCL_SOCKET_IFNAME=eth0, and check the firewall."
_FABRIC = [
    "Test the fabric between the two hosts with `ibstat` and `ib_write_bw`; on RoCE, check NCCL_IB_GID_INDEX.",
    "Check that the peer was still alive. NCCL_NET=Socket rules InfiniBand out; NCCL_IB_TIMEOUT=22 waits longer.",
]
_UNLOCK = "Raise it: `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker."
_TRANSFER = 'An InfiniBand transfer between {{ hosts or "this host" }} and {{ event.peer or "a peer" }}'

_MEMBER = (
    "{% if ranks %}{{ ranks | capfirst }}"
    "{% elif event.pid and hosts %}Process {{ event.pid }} on {{ hosts }}"
    "{% else %}A rank{% endif %}"
)
_ITS_NODE = "On that node, look at the process (`ps -o stat,wchan -p PID`), the end of its log, and `dmesg -T`."
_ASK_AGAIN = [
    "Run `ncclras` again in a minute: a healthy job differs for moments, a hung one shows the same counts.",
    "Take the stack of each rank that is behind, with `whyhang attach` or `py-spy dump --pid PID`.",
]

WORDS = {
    "gpu_fault": Words(
        summary=(
            "{% if event.bus_id %}GPU {{ event.bus_id }}{% else %}A GPU{% endif %}"
            "{% if hosts %} on {{ hosts }}{% endif %} "
            '{% if event.code %}{{ parts | join("; ") }} (Xid {{ event.code }})'
            "{% else %}is lost to the driver{% endif %}.{% if ranks %} It is used by {{ ranks }}.{% endif %}"
        )
    ),
    **{f"xid_{name}": Words(summary=words) for name, words in _XIDS.items()},
    **{f"repair_{name}": Words(next_steps=[step]) for name, step in REPAIRS.items()},
    "undated": Words(next_steps=["Check that the time of these lines (`dmesg -T`) falls within the job."]),
    "foreign_fault": Words(summary="A GPU fault from before this job, or on a GPU that it does not use: {{ line }}"),
    "iommu_fault": Words(
        summary=(
            "The IOMMU refuses transfers of GPU {{ event.bus_id }}, so peer-to-peer (P2P) traffic between GPUs does "
            "not arrive."
        ),
        next_steps=[
            "Confirm by rerunning with NCCL_P2P_DISABLE=1.",
            "Then turn off the IOMMU and PCI ACS in the BIOS, or boot with iommu=pt.",
        ],
    ),
    "gpu_reset": Words(
        summary="The amdgpu driver reset GPU {{ event.bus_id }}.",
        next_steps=[
            (
                "If it is always this GPU, suspect it. If not, rerun with AMD_SERIALIZE_KERNEL=3 to find a kernel "
                "that never ends."
            ),
            "Check that the time of this line (`dmesg -T`) falls within the job.",
        ],
    ),
    "rccl_setting": Words(
        summary="RCCL warns that {{ event.setting }} is not set, without which it can hang.",
        next_steps=["Set {{ event.setting }}.", TAKE_STACKS],
    ),
    "memlock_low": Words(
        summary="Only {{ event.limit }} bytes may be locked, too few for InfiniBand: see `ulimit -l`.",
        next_steps=[_UNLOCK],
    ),
    "mount_silent": Words(
        summary=(
            'The file server {{ event.server }} stopped answering {{ hosts or "this host" }}, so a rank that uses it '
            "waits."
        ),
        next_steps=[
            "Check the mount with `ls` on that node, and that the time of this line falls within the job.",
            "Copy the data to a local disk.",
        ],
    ),
    "idle_gpu": Words(
        summary=(
            "GPU {{ event.index }} is idle at 0% while {{ number }} others read 100%, as GPUs do that wait in NCCL. "
            "The process on GPU {{ event.index }} is the suspect; a GPU's number is not a rank."
        ),
        next_steps=[TAKE_STACKS],
    ),
    "spinning_gpus": Words(
        summary="{{ number }} GPUs read 100% at low power, as GPUs do that wait in NCCL.", next_steps=[TAKE_STACKS]
    ),
    "suspended": Words(
        summary="Process {{ event.pid }} is suspended (state T).",
        next_steps=["Resume it with `kill -CONT {{ event.pid }}`."],
    ),
    "in_kernel": Words(
        summary=(
            "Process {{ event.pid }} is blocked inside the kernel (state D): on a file system, a mount or the GPU "
            "driver."
        ),
        next_steps=["`sudo cat /proc/{{ event.pid }}/stack`, or the call trace in dmesg, says which.", TAKE_STACKS],
    ),
    "defunct": Words(
        summary="Process {{ event.pid }} has exited (defunct), and its parent has not noticed.",
        next_steps=[TAKE_STACKS],
    ),
    # NCCL's RAS service.
    "ras_dead": Words(summary=(_MEMBER + " is considered dead by NCCL's RAS service."), next_steps=[_ITS_NODE]),
    "ras_missing": Words(
        summary=(_MEMBER + " does not answer NCCL's RAS service: it is unresponsive, so suspended, dead or cut off."),
        next_steps=[_ITS_NODE],
    ),
    "ras_error": Words(
        summary=(_MEMBER + " reports an NCCL error."),
        next_steps=["Read the NCCL WARN lines of that rank (NCCL_DEBUG=WARN); the fault may lie with its peer."],
    ),
    "ras_behind": Words(
        summary=(
            _MEMBER + " stopped at {{ event.op }} operation {{ event.count }}, while the others have launched "
            "{{ any_event.others }} and wait."
        ),
        next_steps=_ASK_AGAIN,
    ),
    "ras_uneven": Words(
        summary="The ranks have launched different numbers of collectives, and no one rank is behind the rest.",
        next_steps=_ASK_AGAIN,
    ),
    "ras_mismatch": Words(
        summary="NCCL's RAS service finds the ranks of a communicator at different points (MISMATCH).",
        next_steps=_ASK_AGAIN,
    ),
    # NCCL's warnings.
    "nccl_duplicate": Words(
        summary="Two ranks use the same GPU.",
        next_steps=[
            ("Call torch.cuda.set_device(local_rank) before the first collective, and start no more ranks than GPUs.")
        ],
    ),
    "nccl_rank_twice": Words(
        summary="Two processes claim the same rank.",
        next_steps=[
            "Give each node its own node rank, and start each rank once: by srun or by a launcher, not by both."
        ],
    ),
    "nccl_shm": Words(
        summary="NCCL cannot get shared memory: /dev/shm is too small or full.",
        next_steps=[
            "Give the container more: --shm-size=1g or --ipc=host; in Kubernetes, a Memory emptyDir at /dev/shm.",
            "NCCL_SHM_DISABLE=1 avoids it, at some cost in speed.",
        ],
    ),
    "nccl_shm_missing": Words(
        summary="NCCL cannot attach to a peer's shared memory: the segment is not in /dev/shm.",
        next_steps=[
            "Let the ranks of a node share one /dev/shm (--ipc=host), and set RemoveIPC=no in logind.conf.",
            "Check that the peer was still alive. NCCL_SHM_DISABLE=1 avoids shared memory, at some cost in speed.",
        ],
    ),
    "nccl_nvls": Words(
        summary="NCCL cannot set up NVLink SHARP (NVLS), which points at the Fabric Manager or the NVSwitches.",
        next_steps=["NCCL_NVLS_ENABLE=0 runs without it. Have the node's Fabric Manager checked and restarted."],
    ),
    "nccl_memlock": Words(
        summary="NCCL cannot register memory for InfiniBand, mostly because the limit on locked memory is low.",
        next_steps=[
            _UNLOCK,
            "If it is unlimited already, try NCCL_NET_GDR_LEVEL=LOC: GPU memory needs the nvidia-peermem module.",
        ],
    ),
    "nccl_interface": Words(summary="NCCL finds no network interface to use.", next_steps=[_INTERFACE]),
    "nccl_verbs": Words(summary="NCCL cannot set up an InfiniBand connection.", next_steps=_FABRIC),
    "ib_queue": Words(
        summary="An InfiniBand queue had a fatal error. The fault may be at either end.", next_steps=_FABRIC
    ),
    "ib_event": Words(
        summary='The InfiniBand adapter of {{ names or "a host" }} reports a {{ event.what }}.',
        next_steps=[
            ("Check that host's adapter, cable and switch port (`ibstat`, `dmesg -T`), and run without it meanwhile.")
        ],
    ),
    "ib_timeout": Words(
        summary=(
            _TRANSFER + " ended in a timeout: the peer did not answer. The fault may be at either end or between them."
        ),
        next_steps=_FABRIC,
    ),
    "ib_completion": Words(
        summary=(_TRANSFER + " failed (status {{ event.code }}). The fault may be at either end or between them."),
        next_steps=_FABRIC,
    ),
    "nccl_connect": Words(
        summary='NCCL cannot connect to {{ event.peer or "its peer" }}: {{ event.reason or "it timed out" }}.',
        next_steps=[_INTERFACE, "If the address is right, look in that node's log for a rank that had already ended."],
    ),
    "docker_bridge": Words(
        summary="That looks like the address of a Docker bridge (docker0), which other nodes cannot reach."
    ),
    "nccl_retry": Words(
        summary="NCCL keeps trying to connect to a peer ({{ event.reason }}), and nothing follows.",
        next_steps=[_INTERFACE],
    ),
    "nccl_cuda": Words(summary="A CUDA call inside NCCL failed: {{ event.reason }}."),
    "room_for_nccl": Words(
        next_steps=[
            (
                "NCCL allocates outside torch's cache. Leave it room: use less memory, or make the first collective "
                "early."
            )
        ]
    ),
    "nccl_peer": Words(
        summary="NCCL cannot use peer-to-peer (P2P) access between two GPUs: {{ event.reason }}.",
        next_steps=["NCCL_P2P_DISABLE=1 runs without it."],
    ),
    "nccl_ipc": Words(
        summary="The ranks cannot share GPU memory with each other (IPC).",
        next_steps=[
            ("Run the ranks of a node in one container, with --ipc=host. On ROCm, try HSA_ENABLE_IPC_MODE_LEGACY=0.")
        ],
    ),
    "nccl_fabric": Words(
        summary="NCCL's libfabric plugin (NET/OFI: EFA or Slingshot) failed.",
        next_steps=[
            (
                "Check that the peer was still alive, that `fi_info` lists the adapters on every node, and that "
                "`ulimit -l` is unlimited."
            ),
            (
                "On EFA, the nodes must share a subnet, and a security group that lets all their traffic in and out. "
                "NCCL_NET=Socket rules the plugin out."
            ),
        ],
    ),
    # The store.
    "port_taken": Words(
        summary="The store cannot listen: its address is already in use.",
        next_steps=["End what is left of the earlier job (`ss -ltnp` shows it), or choose another MASTER_PORT."],
    ),
    "stale_store": Words(
        summary=(
            "The store counts {{ number }} workers in a world of {{ total }}: it is stale, or shared with another job."
        ),
        next_steps=[
            ("End what is left of earlier jobs or use another port or store file, and call init_process_group once.")
        ],
    ),
    "head_count": Words(
        summary=(
            "Only {{ number }} of {{ total }} ranks joined the rendezvous ({{ number }}/{{ total }}); the rest never "
            "arrived."
            "{% if others %} All but {{ others }} say that they wait.{% endif %}"
        ),
        next_steps=[SAME_JOB, "Look in the missing ranks' logs for an earlier error."],
    ),
    "unreachable": Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} cannot reach the store at {{ event.address }}:{{ event.port }} '
            '({{ any_event.reason or "timed out" }}). One side\'s log cannot say which side is at fault.'
        ),
        next_steps=[
            (
                "From that node, check that {{ event.address }} resolves (DNS, /etc/hosts) and that no firewall "
                "blocks port {{ event.port }}."
            ),
            ("Check in its log that rank 0 started. " + SAME_JOB),
        ],
    ),
    "mesh_failed": Words(
        summary="Gloo's ranks met at the store but cannot connect to each other.",
        next_steps=["Name the interface that joins the nodes, as in GLOO_SOCKET_IFNAME=eth0, and check /etc/hosts."],
    ),
    "key_timeout": Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} waited at the store until its timeout for another, which had not '
            "come to make the group."
        ),
        next_steps=[TAKE_STACKS, "If one rank works alone at start-up, raise the timeout."],
    ),
    "unique_id": Words(
        summary=(
            "It waited for the ncclUniqueId from rank {{ any_event.root }} of that group, which is busy elsewhere or "
            "gone."
        )
    ),
    "agents": Words(
        summary="The launchers of the nodes did not meet, or lost the rendezvous endpoint.",
        next_steps=[
            (
                "Check that all --nnodes nodes were started, with the same --rdzv-id and an endpoint that each can "
                "reach."
            ),
            ALL_LOGS,
        ],
    ),
    "join_failed": Words(
        summary='{{ ranks | capfirst or "A rank" }} could not meet the others at the store: {{ error }}.',
        next_steps=[SAME_JOB, "Look in rank 0's log for an earlier error."],
    ),
    "member_started": Words(
        summary=(
            '{{ ranks | capfirst or "A rank" }} of {{ event.world }} began to initialise, and the log shows no others.'
        ),
        next_steps=[
            SAME_JOB,
            ("Under Slurm, --ntasks-per-node must equal the devices of a node, and the command must start with srun."),
        ],
    ),
}
