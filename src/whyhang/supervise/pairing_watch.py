"""Watching for collectives that pair wrongly. Once some have, all that follows is in doubt, so one warning is all."""

import logging
import math
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from whyhang.cluster.call_files import NodeCalls, WrongCalls
from whyhang.cluster.exchange import Exchange
from whyhang.collect.call_series import series_in
from whyhang.collect.deadline import within
from whyhang.collect.followed_worlds import World, Worlds
from whyhang.collect.journal_gaps import OWN_FAULT, pairing_gap
from whyhang.collect.probe_files import ProbeFolder
from whyhang.model import CallWindow, Evidence, Job
from whyhang.model.debugging import suppressed
from whyhang.model.ranks import parse_ranks
from whyhang.supervise.shared_calls import SharedCalls

# The analysis and the reading of source are imported where they are used: most jobs never need them.
if TYPE_CHECKING:
    from whyhang.collect.window_source import WindowSource

logger = logging.getLogger(__name__)

_SOURCE_DEADLINE_S = 3.0
_TURN_S = 6.0
"""How long each node leaves the notification to the nodes with lower ranks."""


class PairingWatch:
    def __init__(self, probes: ProbeFolder, exchange: Exchange) -> None:
        self._probes = probes
        self._exchange = exchange
        self._worlds = Worlds(probes)
        self._shared = SharedCalls(exchange)
        self._peers: dict[str, NodeCalls] = {}
        """What the other nodes last published."""
        self._source: WindowSource | None = None
        self._wrong: WrongCalls | None = None
        self._found_at = math.inf
        self._has_notice = False
        self._owes_a_notification = False
        self._has_failed = False

    def tick(self, is_last: bool = False) -> None:
        """Read the ranks' new calls, and compare them. A fault of ours ends this, and not the watch for hangs."""
        if self._has_failed:
            return
        self._has_failed = True
        with suppressed(Exception):
            self._tick(is_last)
            self._has_failed = False

    def take_notice(self) -> bool:
        """Return True once, when a wrong pairing has been found."""
        has_notice = self._has_notice
        self._has_notice = False
        return has_notice

    def take_notification(self, is_last: bool = False) -> bool:
        """Return True once, on the one node that is to notify the user of the wrong pairing."""
        if not self._owes_a_notification:
            return False
        earlier_nodes = self._nodes_before_us()
        if any(peer.has_notified for peer in self._peers.values()) or any(peer.wrong for peer in earlier_nodes):
            self._owes_a_notification = False
            return False
        if not is_last and time.monotonic() - self._found_at < _TURN_S * len(earlier_nodes):
            return False
        self._owes_a_notification = False
        self._shared.has_notified = True
        if is_last and self._worlds.latest:
            self._shared.exchange_now(self._worlds.latest)
        return True

    def add_to(self, evidence: Evidence) -> Evidence:
        """Return the evidence with the calls that paired wrongly, or else with a gap if some were not compared."""
        if self._wrong:
            return _with_calls(evidence, self._wrong)
        gap = OWN_FAULT if self._has_failed else pairing_gap(self._probes)
        return replace(evidence, gaps=(*evidence.gaps, gap)) if gap else evidence

    def _nodes_before_us(self) -> list[NodeCalls]:
        """Return the other nodes that have a lower rank than ours."""
        own = min(self._exchange.node_ranks.members, default=0)
        return [peer for peer in self._peers.values() if min(peer.node_ranks.members, default=0) < own]

    def _tick(self, is_last: bool) -> None:
        worlds = [] if self._wrong else self._worlds.read()
        latest = self._worlds.latest
        if latest is None:
            return
        if is_last:
            self._hear(self._shared.exchange_now(latest), latest)
        else:
            self._hear(self._shared.poll(latest, listens=self._owes_a_notification), latest)
        for world in worlds:
            for group in world.groups.values():
                for window in group.new_windows():
                    self._examine(window, world)

    def _hear(self, peers: dict[str, NodeCalls], world: World) -> None:
        """Take over a wrong pairing that another node has found, or else put its calls beside ours."""
        if not peers:
            return
        self._peers = peers
        for group in world.groups.values():
            group.remote.clear()
        for node, peer in peers.items():
            if peer.wrong and not self._wrong and _pairs_wrongly(peer.wrong):
                self._note(peer.wrong)
            for window in peer.windows:
                if shared := world.groups.get((window.group, parse_ranks(window.ranks))):
                    shared.remote[node] = series_in(window, self._worlds.sites)

    def _examine(self, window: CallWindow, world: World) -> None:
        from whyhang.analysis.wrong_pairing.detection import find_shifts
        from whyhang.collect.window_source import WindowSource

        if self._wrong or not any(find_shifts(window)) or not world.is_comparable():
            return
        if self._source is None:
            self._source = WindowSource(world.ranks[min(world.ranks)].pid, cells=str(self._probes.path))
        source = self._source
        with suppressed(TimeoutError):  # Without the source, the arms of a branch could be taken for a mistake.
            calls = WrongCalls(window, within(_SOURCE_DEADLINE_S, lambda: source.read(window)))
            if _pairs_wrongly(calls):
                self._note(calls)

    def _note(self, wrong: WrongCalls) -> None:
        logger.debug("The calls of group %s pair wrongly", wrong.window.group)
        self._wrong = wrong
        self._shared.wrong = wrong
        self._found_at = time.monotonic()
        self._has_notice = True
        self._owes_a_notification = True


def _with_calls(evidence: Evidence, calls: WrongCalls) -> Evidence:
    snippets = tuple(dict.fromkeys((*evidence.snippets, *calls.snippets)))
    return replace(evidence, call_windows=(calls.window,), snippets=snippets)


def _pairs_wrongly(calls: WrongCalls) -> bool:
    from whyhang.analysis.wrong_pairing.detection import find_wrong_pairing

    return find_wrong_pairing(Job(_with_calls(Evidence("run"), calls)), calls.window) is not None
