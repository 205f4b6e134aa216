"""What Ray, vLLM and SGLang say about their workers."""

from whyhang.readers.logs.parser import LogParser, rule


class Engines(LogParser):
    cues = ("watchdog timeout", "timed out", "broadcast block", "died, exit code", "died unexpectedly", "A worker died",
            "scheduler is dead", "world_rank", "node types", "placement group")  # fmt: skip
    rules = (
        rule("engine_stuck", r"atchdog timeout \(self\.watchdog_timeout=<seconds>"),
        rule("engine_stuck", r"Engine iteration timed out"),
        rule("engine_stuck", r"RPC call to \w{1,60} timed out"),
        rule("engine_waits", r"No available shared memory broadcast block found in"),
        rule(
            "unplaced", r"No available node types can fulfill resource request|Waiting for creating a placement group"
        ),
        rule("exit", r"Worker \w{1,40} pid <pid> died, exit code: <status>"),
        rule("worker_lost", r"Worker proc VllmWorker-<rank> died unexpectedly"),
        rule("worker_lost", r"Rank <rank> scheduler is dead"),
        rule("worker_lost", r"A worker died or was killed while(?:[\s\S]{0,700}?Worker PID: <pid>)?"),
        rule("ray_member", r"ip=(?P<host>[\w.:]{1,64}), pid=<pid>\) world_rank=<rank>"),
    )
