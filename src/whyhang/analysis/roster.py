"""What each rank is doing, whether or not the job is stuck."""

from whyhang.analysis.causes import words
from whyhang.analysis.graph import Graph
from whyhang.analysis.job import Job
from whyhang.analysis.parties import doing
from whyhang.model.diagnosis import Party
from whyhang.model.evidence import Evidence


def roster(evidence: Evidence) -> list[tuple[Party, int | None]]:
    """Each with its step. A job without ranks has a row for each process that trains."""
    graph = Graph(Job(evidence))
    nodes = [graph.trainer(process) for _, process in sorted(graph.job.ranks.items())] or graph.roots
    bottom = {node for found in graph.bottoms for node in found.path}
    return [
        (
            Party(node.process.label, doing(node), at=words.place_of(node.stack), at_bottom=node in bottom),
            node.process.step,
        )
        for node in nodes
        if node.process
    ]
