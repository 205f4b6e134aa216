"""The hosts that the next run should avoid, after a fault of a GPU, a link or a node."""

import ipaddress
import re
from collections.abc import Iterable, Sequence

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.knowledge.events.gpu import GPU_FAULT
from whyhang.knowledge.events.network import IB_EVENT, IB_TIMEOUT
from whyhang.knowledge.events.schedulers import NODE_FAILED
from whyhang.model import Culprit, Event, Fact

_MAX_HOSTS = 32
"""So many hosts do not fail at once, each by a fault of its own."""
_MAX_LINKS = 2
"""A link that fails may be reported from both its ends. More, with no end in common, point at the fabric."""
_NODE_NAME = re.compile(r"(?P<short>[A-Za-z0-9][A-Za-z0-9_-]{0,62})(?:\.[A-Za-z0-9.-]*)?")
"""A host's name. Slurm knows a node by the part before the first dot, in which nothing is special to a shell."""
_OF_A_CULPRITS_GPU = ("bad_gpu", "overtaken")
"""The kinds of fact which say that the GPU of each culprit has failed."""


def hosts_to_exclude(candidate: Candidate, culprits: Sequence[Culprit]) -> Fact | None:
    """Return the fact that names the hosts to avoid, if a fault of their hardware was seen.

    An error that a program or a setting can cause implicates no host, and nor does a collective that only never ends.
    """
    if candidate.basis == "inferred":
        return None
    summary = candidate.facts[0]
    if summary.kind == IB_TIMEOUT.name:
        return _ends_of_links(summary.events)
    hosts = _node_names(_struck_hosts(candidate, culprits))
    return Fact("exclude", names=hosts) if hosts else None


def _struck_hosts(candidate: Candidate, culprits: Sequence[Culprit]) -> list[str | None]:
    summary = candidate.facts[0]
    of_culprits = [culprit.host for culprit in culprits]
    of_events = [event.host for event in summary.events]
    if summary.kind in (GPU_FAULT.name, IB_EVENT.name):
        return of_events if any(of_events) else of_culprits
    if summary.kind == NODE_FAILED.name:
        # The label of such a line is that of the node which survived to write it.
        return [event.values.get("host") for event in summary.events]
    if candidate.cause == "gpu_fault" and any(fact.kind in _OF_A_CULPRITS_GPU for fact in candidate.facts):
        return of_culprits or of_events
    return []


def _ends_of_links(events: Sequence[Event]) -> Fact | None:
    """Return the end that all the failed links share, or else the ends of the one link. NCCL gives a peer's address."""
    first_code = events[0].values.get("code")
    links = {(event.host, event.values.get("peer")) for event in events if event.values.get("code") == first_code}
    ends = {end for link in links for end in link}
    shared = {end for end in ends if all(end in link for link in links)}
    if None in ends or (not shared and len(links) > _MAX_LINKS):
        return None
    implicated = sorted(filter(None, shared or ends))
    hosts = _node_names(implicated)
    addresses = [Fact("address", names=[end]) for end in implicated if _is_an_address(end)]
    return Fact("exclude_link", names=hosts, parts=addresses, number=len(implicated)) if hosts or addresses else None


def _node_names(hosts: Iterable[str | None]) -> list[str]:
    """Return the hosts by the names that Slurm takes, without any that could not be pasted into a shell."""
    matches = [_NODE_NAME.fullmatch(host) for host in hosts if host and not _is_an_address(host)]
    names = sorted({match["short"] for match in matches if match} - {"localhost"})
    return names if len(names) <= _MAX_HOSTS else []


def _is_an_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
