"""GPUs, links and hosts: the causes `gpu_fault` and `transport`, and ranks that cannot reach each other."""

from whyhang.wording.steps import ALL_LOGS, SAME_JOB, TAKE_STACKS
from whyhang.wording.templates import Words

REPAIRS = {
    "restart": "Restart the job. If it comes back on any GPU, suspect a kernel: rerun with CUDA_LAUNCH_BLOCKING=1.",
    "reset": "Reset the GPU (`nvidia-smi --gpu-reset`) or reboot. If it comes back, take the node out of service.",
    "reboot": "Reboot the host, and check that GPU's power, cooling and PCIe seating. Until then, run on other nodes.",
    "nvlink": "Check `nvidia-smi nvlink --errorcounters`, reset the GPUs, and run on other nodes if it comes back.",
}
_XIDS = {
    "off_the_bus": "has fallen off the bus", "double_bit": "had a double-bit ECC error",
    "uncontained": "had an uncontained memory error", "unrecovered": "had an unrecovered ECC error",
    "remap": "failed to remap a bad memory row", "nvlink": "had an NVLink error",
    "gsp": "has GSP firmware that does not answer", "controller": "has a halted micro-controller",
    "context_switch": "timed out in a context switch", "initialisation": "failed to initialise",
    "contained": "had a contained memory error", "stopped": "stopped processing",
    "exception": "raised an exception in a kernel", "page_fault": "had a memory page fault",
    "command_stream": "was sent a corrupt command stream",
}  # fmt: skip
_INTERFACE = "Name the interface that joins the nodes, as in NCCL_SOCKET_IFNAME=eth0, and check the firewall."
_FABRIC = (
    "Test the fabric between the two hosts with `ibstat` and `ib_write_bw`; on RoCE, check NCCL_IB_GID_INDEX.\n"
    "Check that the peer was still alive. NCCL_NET=Socket rules InfiniBand out; NCCL_IB_TIMEOUT=22 waits longer."
)
_UNLOCK = "Raise it: `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker."
_TRANSFER = "An InfiniBand transfer between [{hosts}|this host] and [{peer}|a peer]"
_EITHER_END = "The fault may be at either end or between them."
_MEMBER = "[{Ranks}|Process {pid} on {hosts}|A rank]"
_ITS_NODE = "On that node, look at the process (`ps -o stat,wchan -p PID`), the end of its log, and `dmesg -T`."
_ASK_AGAIN = (
    "Run `ncclras` again in a minute: a healthy job differs for moments, a hung one shows the same counts.\n"
    "Take the stack of each rank that is behind, with `whyhang attach` or `py-spy dump --pid PID`."
)

WORDS = {
    "gpu_fault": Words("[GPU {bus_id}|A GPU][ on {hosts}] [{parts} (Xid {code})|is lost to the driver].[ It is used "
        "by {ranks}.]"),
    **{f"xid_{name}": Words(words) for name, words in _XIDS.items()},
    **{f"repair_{name}": Words(tries=step) for name, step in REPAIRS.items()},
    "undated": Words(tries="Check that the time of these lines (`dmesg -T`) falls within the job."),
    "foreign_fault": Words("A GPU fault from before this job, or on a GPU that it does not use: {line}"),
    "iommu_fault": Words("The IOMMU refuses transfers of GPU {bus_id}, so peer-to-peer (P2P) traffic between GPUs "
        "does not arrive.",
        tries="Confirm by rerunning with NCCL_P2P_DISABLE=1.\nThen turn off the IOMMU and PCI ACS in the BIOS, or "
        "boot with iommu=pt."),
    "gpu_reset": Words("The amdgpu driver reset GPU {bus_id}.",
        tries="If it is always this GPU, suspect it. If not, rerun with AMD_SERIALIZE_KERNEL=3 to find a kernel that "
        "never ends.\nCheck that the time of this line (`dmesg -T`) falls within the job."),
    "rccl_setting": Words("RCCL warns that {setting} is not set, without which it can hang.",
        tries=f"Set {{setting}}.\n{TAKE_STACKS}"),
    "memlock_low": Words("Only {limit} bytes may be locked, too few for InfiniBand: see `ulimit -l`.", tries=_UNLOCK),
    "mount_silent": Words("The file server {server} stopped answering [{hosts}|this host], so a rank that uses it "
        "waits.",
        tries="Check the mount with `ls` on that node, and that the time of this line falls within the job.\n"
        "Copy the data to a local disk."),
    "idle_gpu": Words("GPU {index} is idle at 0% while {number} others read 100%, as GPUs do that wait in NCCL. The "
        "process on GPU {index} is the suspect; a GPU's number is not a rank.", tries=TAKE_STACKS),
    "spinning_gpus": Words("{number} GPUs read 100% at low power, as GPUs do that wait in NCCL.", tries=TAKE_STACKS),
    "suspended": Words("Process {pid} is suspended (state T).", tries="Resume it with `kill -CONT {pid}`."),
    "in_kernel": Words("Process {pid} is blocked inside the kernel (state D): on a file system, a mount or the GPU "
        "driver.", tries=f"`sudo cat /proc/{{pid}}/stack`, or the call trace in dmesg, says which.\n{TAKE_STACKS}"),
    "defunct": Words("Process {pid} has exited (defunct), and its parent has not noticed.", tries=TAKE_STACKS),
    # NCCL's RAS service.
    "ras_dead": Words(f"{_MEMBER} is considered dead by NCCL's RAS service.", tries=_ITS_NODE),
    "ras_missing": Words(
        f"{_MEMBER} does not answer NCCL's RAS service: it is unresponsive, so suspended, dead or cut "
        "off.", tries=_ITS_NODE),
    "ras_error": Words(f"{_MEMBER} reports an NCCL error.",
        tries="Read the NCCL WARN lines of that rank (NCCL_DEBUG=WARN); the fault may lie with its peer."),
    "ras_behind": Words(f"{_MEMBER} stopped at {{op}} operation {{count}}, while the others have launched "
        "{others:any} and wait.", tries=_ASK_AGAIN),
    "ras_uneven": Words("The ranks have launched different numbers of collectives, and no one rank is behind the "
        "rest.", tries=_ASK_AGAIN),
    "ras_mismatch": Words("NCCL's RAS service finds the ranks of a communicator at different points (MISMATCH).",
        tries=_ASK_AGAIN),
    # NCCL's warnings.
    "nccl_duplicate": Words("Two ranks use the same GPU.",
        tries="Call torch.cuda.set_device(local_rank) before the first collective, and start no more ranks than GPUs."),
    "nccl_rank_twice": Words("Two processes claim the same rank.",
        tries="Give each node its own node rank, and start each rank once: by srun or by a launcher, not by both."),
    "nccl_shm": Words("NCCL cannot get shared memory: /dev/shm is too small or full.",
        tries="Give the container more: --shm-size=1g or --ipc=host; in Kubernetes, a Memory emptyDir at "
        "/dev/shm.\nNCCL_SHM_DISABLE=1 avoids it, at some cost in speed."),
    "nccl_shm_missing": Words("NCCL cannot attach to a peer's shared memory: the segment is not in /dev/shm.",
        tries="Let the ranks of a node share one /dev/shm (--ipc=host), and set RemoveIPC=no in logind.conf.\nCheck "
        "that the peer was still alive. NCCL_SHM_DISABLE=1 avoids shared memory, at some cost in speed."),
    "nccl_nvls": Words("NCCL cannot set up NVLink SHARP (NVLS), which points at the Fabric Manager or the NVSwitches.",
        tries="NCCL_NVLS_ENABLE=0 runs without it. Have the node's Fabric Manager checked and restarted."),
    "nccl_memlock": Words("NCCL cannot register memory for InfiniBand, mostly because the limit on locked memory is "
        "low.", tries=f"{_UNLOCK}\nIf it is unlimited "
        "already, try NCCL_NET_GDR_LEVEL=LOC: GPU memory needs the nvidia-peermem module."),
    "nccl_interface": Words("NCCL finds no network interface to use.", tries=_INTERFACE),
    "nccl_verbs": Words("NCCL cannot set up an InfiniBand connection.", tries=_FABRIC),
    "ib_queue": Words("An InfiniBand queue had a fatal error. The fault may be at either end.", tries=_FABRIC),
    "ib_event": Words("The InfiniBand adapter of [{names}|a host] reports a {what}.",
        tries="Check that host's adapter, cable and switch port (`ibstat`, `dmesg -T`), and run without it meanwhile."),
    "ib_timeout": Words(f"{_TRANSFER} ended in a timeout: the peer did not answer. {_EITHER_END}", tries=_FABRIC),
    "ib_completion": Words(f"{_TRANSFER} failed (status {{code}}). {_EITHER_END}", tries=_FABRIC),
    "nccl_connect": Words("NCCL cannot connect to [{peer}|its peer]: [{reason}|it timed out].",
        tries=f"{_INTERFACE}\n"
        "If the address is right, look in that node's log for a rank that had already ended."),
    "docker_bridge": Words("That looks like the address of a Docker bridge (docker0), which other nodes cannot reach."),
    "nccl_retry": Words("NCCL keeps trying to connect to a peer ({reason}), and nothing follows.", tries=_INTERFACE),
    "nccl_cuda": Words("A CUDA call inside NCCL failed: {reason}."),
    "room_for_nccl": Words(tries="NCCL allocates outside torch's cache. Leave it room: use less memory, or make the "
        "first collective early."),
    "nccl_peer": Words("NCCL cannot use peer-to-peer (P2P) access between two GPUs: {reason}.",
        tries="NCCL_P2P_DISABLE=1 runs without it."),
    "nccl_ipc": Words("The ranks cannot share GPU memory with each other (IPC).",
        tries="Run the ranks of a node in one container, with --ipc=host. On ROCm, try HSA_ENABLE_IPC_MODE_LEGACY=0."),
    "nccl_fabric": Words("NCCL's libfabric plugin (NET/OFI: EFA or Slingshot) failed.",
        tries="Check that the peer was still alive, that `fi_info` lists the adapters on every node, and that "
        "`ulimit -l` is unlimited.\nOn EFA, the nodes must share a subnet, and a security group that lets all their "
        "traffic in and out. NCCL_NET=Socket rules the plugin out."),
    # The store.
    "port_taken": Words("The store cannot listen: its address is already in use.",
        tries="End what is left of the earlier job (`ss -ltnp` shows it), or choose another MASTER_PORT."),
    "stale_store": Words("The store counts {number} workers in a world of {total}: it is stale, or shared with "
        "another job.",
        tries="End what is left of earlier jobs or use another port or store file, and call init_process_group once."),
    "head_count": Words("Only {number} of {total} ranks joined the rendezvous ({number}/{total}); the rest never "
        "arrived.[ All but {others} say that they wait.]",
        tries=f"{SAME_JOB}\nLook in the missing ranks' logs for an earlier error."),
    "unreachable": Words("[{Ranks}|A rank] cannot reach the store at {address}:{port} ([{reason:any}|timed out]). "
        "One side's log cannot say which side is at fault.",

        tries="From that node, check that {address} resolves (DNS, /etc/hosts) and that no firewall blocks port {port}."
        f"\nCheck in its log that rank 0 started. {SAME_JOB}"),
    "mesh_failed": Words("Gloo's ranks met at the store but cannot connect to each other.",
        tries="Name the interface that joins the nodes, as in GLOO_SOCKET_IFNAME=eth0, and check /etc/hosts."),
    "key_timeout": Words("[{Ranks}|A rank] waited at the store until its timeout for another, which had not come to "
        "make the group.", tries=f"{TAKE_STACKS}\nIf one rank works alone at start-up, raise the timeout."),
    "unique_id": Words("It waited for the ncclUniqueId from rank {root:any} of that group, which is busy elsewhere or "
        "gone."),
    "agents": Words("The launchers of the nodes did not meet, or lost the rendezvous endpoint.",
        tries="Check that all --nnodes nodes were started, with the same --rdzv-id and an endpoint that "
        f"each can reach.\n{ALL_LOGS}"),
    "join_failed": Words("[{Ranks}|A rank] could not meet the others at the store: {error}.",
        tries=f"{SAME_JOB}\nLook in rank 0's log for an earlier error."),
    "member_started": Words("[{Ranks}|A rank] of {world} began to initialise, and the log shows no others.",
        tries=f"{SAME_JOB}\nUnder Slurm, --ntasks-per-node must equal the devices of a node, and "
        "the command must start with srun."),
}  # fmt: skip
