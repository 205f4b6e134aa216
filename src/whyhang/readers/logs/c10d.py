"""Gloo, the store, rendezvous, and the reports of torch's debug modes and of Horovod's stall check."""

from whyhang.readers.logs.parser import LogParser, rule

_RANKS = r"\d{1,6}(?:, \d{1,6}){0,2000}"
_PRINT = (
    r"Rank <member> is running (?P<inconsistent>inconsistent )?collective: (?:CollectiveFingerPrint\()?"
    r"(?:SequenceNumber=<seq>,? )?(?:OpType=)?(?P<op>[A-Z_]{1,40})"
    r"(?: , TensorShape=\[(?P<shape>[\d,\s]{0,200})\], TensorDtypes=(?P<dtype>\w{1,20}))?"
)


class Gloo(LogParser):
    cues = ("timed out", "by peer", "monitoredBarrier", "op.preamble", "connectFullMesh", "gloo/transport")
    rules = (
        rule("gloo_timeout", r"Timed out waiting <timeout_ms>ms for (?:send|recv) operation"),
        rule("peer_gone", r"Connection closed by peer \[(?P<peer>[\w.:%]{1,64})\]"),
        rule("peer_gone", r"(?:Read error|writev?) \[(?P<peer>[\w.:%]{1,64})\]:\d{1,5}: (?:Connection reset|Broken)"),
        rule("size_mismatch", r"op\.preamble\.length <= op\.nbytes\. <got> vs <expected>"),
        rule("barrier_late", rf"Ranks? (?P<ranks>{_RANKS}) failed to pass monitoredBarrier in <timeout_ms>"),
        rule("barrier_reached", r"Rank <member> successfully reached monitoredBarrier"),
        rule("mesh_failed", r"Gloo connectFullMesh failed"),
    )


class Store(LogParser):
    cues = (
        "store based barrier", "timed out", "socket has", "gai error", "RendezvousError", "RendezvousTimeout",
        "RendezvousConnection", "RendezvousClosed", "already in use", "ncclUniqueId", "wait timeout", "Socket Timeout",
        "Initializing distributed", "Initializing ddp", "processes registered", "should dump", "recvValue", "sendBytes",
    )  # fmt: skip
    _COUNT = (
        r" for rank: <member>,(?: for)? key:[^(]{1,120}\(world_size=<world>,"
        r" (?:worker_count|num_workers_joined)=<joined>"
    )
    _ADDRESS = r"\((?P<address>[\w.:-]{1,253}), <port>\)"
    rules = (
        rule("store_wait", rf"Waiting in store based barrier to initialize process group[^:]{{0,40}}?{_COUNT}"),
        rule("store_timeout", "Timed out initializing process group in store based barrier on" + _COUNT[4:]),
        rule("store_passed", r"Rank <member>: Completed store-based barrier[\s\S]{0,80}?with <world> nodes"),
        rule("store_timeout", r"Timed out after \d{1,9} seconds waiting for clients\. <joined>/<world> clients"),
        rule("connect_timeout", rf"The client socket has timed out after \w{{1,20}} while[^(]{{0,40}}{_ADDRESS}"),
        rule("connect_failed", rf"The client socket has failed to connect to any network address of {_ADDRESS}"),
        rule(
            "connect_retry",
            r"The client socket has failed to connect to \[?(?P<address>[\w.:-]{1,253}?)\]?:<port>"
            r" \((?:errno|system error): (?!97\b)\d{1,5} - (?P<reason>[^)]{1,80})\)",
        ),
        rule(
            "name_unknown",
            rf"network addresses of {_ADDRESS} cannot be retrieved \(gai error: (?P<reason>[^)]{{1,80}})",
        ),
        rule("port_taken", r"(?:RuntimeError:|failed to listen on any local[^\n]{0,160}?) [Aa]ddress already in use"),
        rule("port_taken", r"bind to \S{1,80} \(errno: 98[^)]{0,40}\)\.[^(]{0,400}?socket has failed to listen"),
        rule("store_gone", r"Failed to check the .should dump. flag on TCPStore|(?:recvValue|sendBytes) failed"),
        rule("key_timeout", r"retrieving ncclUniqueId from \[<root>\] via c10d key-value store(?P<how>[^\n]{0,160})"),
        rule("key_timeout", r"(?:Error: (?:Socket Timeout|Wait timeout|connect\(\) timed out)|wait timeout after \d)"),
        rule("agent_rendezvous", r"Rendezvous(?P<how>Timeout|Connection|Closed)Error(?![(\w])"),
        rule("member_started", r"nitializing (?:distributed|ddp): GLOBAL_RANK: <rank>, MEMBER: \d{1,6}/<world>"),
        rule("store_passed", r"All (?:distributed|DDP) processes registered\. Starting \D{0,20}<world>"),
    )


class Reports(LogParser):
    cues = ("join collective", "finish collective", "lagging", "running collective", "inconsistent", "missing ranks",
            "ready ranks", "Timeout at collective", "DDP expects")  # fmt: skip
    rules = (
        rule("desync_joined", rf"\[(?P<ranks>{_RANKS})\] joined but didn't finish collective #<seq>"),
        rule(
            "desync_late",
            rf"\[(?P<ranks>{_RANKS})\] finished collective #\d{{1,20}}, but didn't join collective #<seq>",
        ),
        rule("desync_late", rf"ranks \[(?P<ranks>{_RANKS})\] are the lagging ranks"),
        rule("fingerprint", _PRINT),
        rule("model_differs", r"DDP expects same model across all ranks"),
        rule("horovod_missing", rf"\[missing ranks: (?P<ranks>{_RANKS}) \]"),
        rule("horovod_ready", rf"\[ready ranks: (?P<ranks>{_RANKS}) \]"),
        rule("horovod_missing", r"(?:Missing|Stalled) ranks:(?P<block>(?: \d{1,6}!?: \[[^\]]{0,2000}\]){1,500})"),
    )
