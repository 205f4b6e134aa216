"""Clusters in namespaces of their own. They reach nothing outside, and end with the process that holds them."""

import os
import subprocess
from pathlib import Path

from harness import wait_for

_PRIVATE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_SLURM_CONF = """
    ClusterName=bed
    SlurmctldHost=head(10.77.0.1)
    SlurmUser=root
    AuthInfo=socket={folder}/munge.socket,cred_expire=10
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd-%n.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    SelectType=select/cons_tres
    SlurmdParameters=config_overrides
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    MailProg=/bin/true
    ReturnToService=2
    GresTypes=gpu
    NodeName=n1 NodeAddr=10.77.0.11 CPUs=2 Gres=gpu:2 State=UNKNOWN
    NodeName=n2 NodeAddr=10.77.0.12 CPUs=2 Gres=gpu:2 State=UNKNOWN
    PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
_HOSTS = "127.0.0.1 localhost\n10.77.0.1 head\n10.77.0.11 n1\n10.77.0.12 n2\n"


class Machine:
    """A network, a host name and a process table of its own. Bash, as its first process, reaps orphans."""

    def __init__(self, box, name, within=()):
        self._box, self.name = box, name
        script = f"hostname {name}; ip link set lo up; mount --bind hosts /etc/hosts; echo up; sleep infinity & wait"
        box.write("hosts", _HOSTS)
        self._holder = box.start(*within, *_PRIVATE, "bash", "-ec", script)
        self._holder.wait_for_text("up")
        self.pid = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
        self.enter = ("nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--pid", f"--wd={box.folder}")

    def start(self, *command, **options):
        return self._box.start(*self.enter, *command, **options)

    def ask(self, *command, check=True):
        words = [*self.enter, *map(str, command)]
        done = subprocess.run(words, env=self._box.environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def switch_off(self):
        """The kernel kills every process of a namespace whose first one dies."""
        self._holder.popen.kill()


class Lan:
    """A head and two nodes on a bridge."""

    def __init__(self, box):
        assert os.geteuid() == 0, "these tests make network namespaces, which takes root"
        box.environment |= {"PATH": f"{box.environment['PATH']}:/usr/sbin", "GLOO_SOCKET_IFNAME": "eth0"}
        self.head, self.nodes = Machine(box, "head"), [Machine(box, "n1"), Machine(box, "n2")]
        self.head.ask("sh", "-ec", "ip link add lan type bridge; ip addr add 10.77.0.1/24 dev lan; ip link set lan up")
        for number, node in enumerate(self.nodes, 11):
            ends = (node.name, "netns", self.head.pid, "type", "veth", "peer", "name", "eth0", "netns", node.pid)
            subprocess.run(["ip", "link", "add", *map(str, ends)], env=box.environment, check=True)
            self.head.ask("ip", "link", "set", node.name, "master", "lan", "up")
            node.ask("sh", "-ec", f"ip addr add 10.77.0.{number}/24 dev eth0; ip link set eth0 up")


class Slurm(Lan):
    """Debian's Slurm and munge, with the controller on the head."""

    def __init__(self, box):
        super().__init__(box)
        self._box, folder = box, box.folder / "slurm"
        box.environment["SLURM_CONF"] = str(box.write("slurm/slurm.conf", _SLURM_CONF.format(folder=folder)))
        # Slurm hands out any device file as a GPU.
        box.write("slurm/gres.conf", "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        self.head.start("munged", "--foreground", "--force", *(f"--{k}={folder / name}" for k, name in files.items()))
        wait_for((folder / "munge.socket").exists, "munge")
        daemons = [
            self.head.start("slurmctld", "-D"),
            *(node.start("slurmd", "-D", "-N", node.name) for node in self.nodes),
        ]
        wait_for(
            lambda: self.head.ask("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle",
            lambda: "two idle nodes:\n" + "".join(daemon.stderr for daemon in daemons),
            60,
        )

    def submit(self, script, *options):
        """Returns the job's id."""
        path = self._box.write("job.sh", f"#!/bin/sh\n{script}\n")
        return self.head.ask("sbatch", "--parsable", "--nodes", "2", "--ntasks-per-node", "1", *options, path)

    def log(self, job):
        path = self._box.folder / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for_text(self, job, text, times=1):
        wait_for(lambda: self.log(job).count(text) >= times, lambda: f"{text!r} in:\n{self.log(job)}")

    def cut_link(self):
        """Between the two nodes. Both still reach the controller and the shared folder."""
        rules = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; "
        for node, other in zip(self.nodes, ("10.77.0.12", "10.77.0.11"), strict=True):
            node.ask("nft", f"{rules}add rule ip cut in ip saddr {other} drop")

    def unplug(self, node):
        self.head.ask("ip", "link", "set", node.name, "down")
