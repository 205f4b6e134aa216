"""Telling the other nodes which ranks are ours, so that they can name them if we vanish."""

from collections.abc import Iterable

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.membership import has_ranks_elsewhere, node_ranks_of, node_ranks_of_probes
from whyhang.collect import procfs
from whyhang.collect.probe_files import ProbeFolder
from whyhang.model import Evidence

_RETRY_S = 1.0
"""How often the probes' facts are read again until the ranks have joined their process group."""


class RankPublisher:
    def __init__(self, probes: ProbeFolder, exchange: Exchange) -> None:
        self._probes = probes
        self._exchange = exchange
        self._pids: set[int] = set()
        self._read_at = 0.0

    def from_probes(self, probed_pids: Iterable[int], now: float) -> None:
        """Publish the ranks that the probes report, if they may have changed."""
        pids = set(probed_pids)
        may_have_joined = not self._exchange.node_ranks.joined and now - self._read_at > _RETRY_S
        if pids == self._pids and not may_have_joined:
            return
        self._pids = pids
        self._read_at = now
        facts_by_pid = {}
        for pid in sorted(pids):
            facts = self._probes.facts(pid)
            if facts and facts.rank is not None:
                facts_by_pid[pid] = facts
        if facts_by_pid:
            node_ranks = node_ranks_of_probes(facts_by_pid.values())
            environment = procfs.environment(max(facts_by_pid))
            self._exchange.set_ranks(node_ranks, has_ranks_elsewhere(node_ranks, environment))

    def from_capture(self, capture: Evidence) -> None:
        """Publish the ranks that a capture shows, which need no probe."""
        node_ranks = node_ranks_of(capture)
        environments = (process.environment for process in capture.processes if process.rank is not None)
        self._exchange.set_ranks(node_ranks, has_ranks_elsewhere(node_ranks, next(environments, {})))
