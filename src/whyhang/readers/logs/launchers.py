"""What torchrun, accelerate, mp.spawn, deepspeed, Lightning, mpirun and Slurm say about the job's processes."""

import signal
from collections.abc import Iterator

from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_HOST = r"(?P<host>[\w.-]{1,253})"
_SIGNAL = r"(?P<signal>SIG[A-Z]{2,6}?(?=[^A-Z]|$))"
_ANY = r"[\s\S]{0,120}?"
_SLURM_STATUS = {"Killed": -9, "OutOfMemory": -9, "Aborted": -6, "Terminated": -15, "Segmentationfault": -11,
                 "Buserror": -7}  # fmt: skip


class Launchers(LogParser):
    """An `exit` has a `status`, and whichever of `rank`, `local`, `pid` and `tasks` its launcher gives."""

    cues = (
        "exitcode", "closing signal", "death signal", "terminated with", "Terminating process", "via signal",
        "sigkill_handler", "Killing subprocess", "exits successfully", "return code", "exit status", "died with",
        "global_ranks", "restart worker", "OMP_NUM_THREADS", "world_size", "srun: error", "slurmstepd",
        "CANCELLED AT", "mpirun", "OOMKilled", "successfully finished", "running low on memory",
        "Killed", "core dumped", "Segmentation fault", "got signal", "preempted", "requeue", "Node failure",
        "spawned with", "num_local_procs", "TERM_RUNLIMIT", "TERM_PREEMPT", "TERM_MEMLIMIT", "job killed",
        "memory pressure", "Received SIGTERM",
    )  # fmt: skip
    rules = (
        rule("exit", rf"failed \(exitcode: <status>\){_ANY}local_rank: <local> \(pid: <pid>\)"),
        rule(
            "exit",
            rf"(?:host : {_HOST}\s{_ANY})?rank : <rank> \(local_rank: <local>\){_ANY}exitcode : <status> \(pid: <pid>",
        ),
        rule("exit", rf"rocess <index> terminated with (?:signal {_SIGNAL}|exit code <status>)"),
        rule("exit", r"Process <index> terminated with the following (?P<raised>error)"),
        rule("exit", r"\[rank: <rank>\] Child process with PID <pid> terminated with code <status>"),
        rule("exit", r"exits with return code = <status>"),
        rule("exit", rf"' died with <Signals\.{_SIGNAL}|' returned non-zero exit status <status>(?P<wrapper>\.)"),
        rule("exit", rf"noticed that process rank <rank> with PID \d{{1,9}} on node {_HOST} exited on signal <number>"),
        rule("exit", r"Process name: \[\[\d{1,9},\d{1,9}\],<rank>\] Exit code: <status>"),
        rule(
            "exit",
            rf"srun: error: {_HOST}: tasks? (?P<tasks>[\d,-]{{1,200}}): (?:Exited with exit code <status>"
            r"|(?P<word>Killed|Out Of Memory|Aborted|Terminated|Segmentation fault|Bus error))",
        ),
        rule(  # The shell's.
            "exit",
            r"(?m)(?:^|: line \d{1,5}:\x20{1,9}\d{1,9}\x20)(?=(?P<shell>\w))"
            r"(?P<word>Killed|Segmentation\sfault|Bus\serror|Aborted)"
            r"(?:\x20{0,20}\(core\sdumped\)|$|\x20{1,30}(?:python|torchrun))",
        ),
        rule("spawned", r"process <pid> spawned with command[^\n]{0,400}?--local_rank=<local>"),
        rule("stopped", rf"Sending process <pid> closing signal {_SIGNAL}"),
        rule("stopped", rf"Terminating process <pid> via signal {_SIGNAL}"),
        rule("stopped", r"Killing subprocess <pid>"),
        rule("forced", r"Unable to shutdown process <pid> via"),
        rule("signalled", r"Received (?:Signals\.)?(?P<name>\w{1,10}) death signal"),
        rule("signalled", r"SignalException: Process \d{1,9} got signal: (?P<name>\d{1,2})"),
        rule("signalled", r"closing signal (?P<name>SIGHUP)"),
        rule("signalled", r"\] Received (?P<name>SIGTERM): 15"),
        rule("signalled", r"Main process received (?P<name>SIGINT|SIGTERM)"),
        rule(
            "cancelled",
            r"CANCELLED AT (?P<time>[\dT:-]{19})(?:\.\d{1,6})?"
            r"(?: DUE TO (?P<why>TIME LIMIT|NODE FAILURE|PREEMPTION|JOB REQUEUE|TASK FAILURE))?",
        ),
        rule("cancelled", r"TERM_RUNLIMIT|job killed: walltime"),
        rule("node_failed", rf"Node failure on {_HOST}|DUE TO NODE FAILURE"),
        rule("preempted", r"this job is preempted|TERM_PREEMPT|DUE TO (?P<slurm>PREEMPTION|JOB REQUEUE)"),
        rule("preempted", r"Handling auto-requeue signal|Requeued SLURM job"),
        rule("host_oom", r"TERM_MEMLIMIT"),
        rule(
            "host_oom",
            r"Detected \d{1,6} oom[-_]kill event|OOMKilled|node running low on memory|due to memory pressure \(OOM",
        ),
        rule("node_ranks", r"global_ranks=\[(?P<ranks>\d{1,6}(?:, \d{1,6}){0,63})\]"),
        rule("node_ranks", r"num_local_procs=\d{1,3}, node_rank=(?P<ranks>0)\b"),
        rule("world", r"global_world_sizes=\[<world>"),
        rule("world", r"world_size(?<!group_world_size)(?<![a-su-z]_world_size)(?:=|: |\s)<world>\b(?!\.\d)"),
        rule("started", r"Setting OMP_NUM_THREADS environment variable"),
        rule("restarted", r"will restart worker group"),
        rule("finished", r"Process <pid> exits successfully|worker group successfully finished"),
    )

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            values = seen.values
            if seen.kind == "exit" and "status" not in values:
                values["status"] = str(_status(values))
            yield seen


def _status(values: dict[str, str]) -> int:
    if "word" in values:
        return _SLURM_STATUS[values["word"].replace(" ", "")]
    if "number" in values:
        return -int(values["number"])
    return -int(getattr(signal.Signals, values.get("signal", ""), -1))
