"""Following a change from variable to variable, to the conditions and calls that read it."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from whyhang.collect.effects.flows import Flow
from whyhang.collect.effects.variables import Variable
from whyhang.model.effects import STRENGTHS, Reader, Strength

_MAX_HOPS = 14
"""How many flows a change is followed through. A call takes two, and each further one is more likely a namesake."""
_MAX_VISITS = 2000
_MAX_READERS = 24


class _Arrival(NamedTuple):
    flow: Flow
    has_lasted: bool
    is_diluted: bool
    hops: int = 0

    @property
    def strength(self) -> Strength:
        if self.is_diluted:
            return "diluted"
        return "lasting" if self.has_lasted else "passing"

    @property
    def weakness(self) -> int:
        return STRENGTHS.index(self.strength)


class _Index:
    """Flows by variable. One of a known family is not taken for its namesake in another."""

    def __init__(self) -> None:
        self._flows: dict[Variable, list[tuple[str, Flow]]] = collections.defaultdict(list)

    def add(self, variable: Variable, flow: Flow) -> None:
        self._flows[variable.of_any_family].append((variable.family, flow))

    def __getitem__(self, variable: Variable) -> list[Flow]:
        return [flow for family, flow in self._flows.get(variable.of_any_family, ()) if variable.may_be_of(family)]


class Flows:
    """The flows of the statements that have run, in all the files that were read."""

    def __init__(self, flows: Sequence[Flow]) -> None:
        self._reading = _Index()
        self._under = _Index()
        for flow in flows:
            for variable in flow.value.reads:
                self._reading.add(variable, flow)
            for test in flow.under:
                if test.kind == "test" or _outlives_its_call(flow):
                    self._under.add(test, flow)
        self._data: dict[Variable, set[tuple[str, range]]] = {}
        """The variables that hold a rank's own data, each with the statements that put it there.

        Namesakes in all families count, since a doubt leaves the blame with the guard.
        """
        self._find_data(flows)

    def _find_data(self, flows: Sequence[Flow]) -> None:
        pending = [flow for flow in flows if flow.replaces and flow.value.is_measured]
        while pending:
            flow = pending.pop()
            target = flow.target.of_any_family
            if target not in self._data:
                pending += [one for one in self._reading[target] if one.replaces and target in _materials_of(one)]
            self._data.setdefault(target, set()).add((flow.file, flow.lines))

    def _is_lost_in_data(self, flow: Flow) -> bool:
        return not flow.lasts and flow.target.of_any_family in self._data

    def decided_by(self, test: Variable) -> list[Flow]:
        return self._under[test]

    def readers_of(self, changes: Iterable[Flow], test: Variable) -> tuple[Reader, ...]:
        """Return the conditions and calls that these flows reach, the strongest and then the nearest first.

        No way leads through the `test` that they are under, or each statement there would reach what any does.
        """
        pending = collections.deque(_Arrival(flow, flow.lasts, self._is_lost_in_data(flow)) for flow in changes)
        best: dict[Variable, _Arrival] = {}
        for _ in range(_MAX_VISITS):
            if not pending:
                break
            arrival = pending.popleft()
            target = arrival.flow.target
            if target != test and (target not in best or arrival.weakness < best[target].weakness):
                best[target] = arrival
                pending += self._onward(arrival)

        readers = [
            Reader(variable.owner, int(variable.name), arrival.strength, variable.kind == "test", arrival.hops)
            for variable, arrival in sorted(best.items(), key=lambda item: (item[1].weakness, item[1].hops))
            if variable.kind in ("test", "call")
        ]
        return tuple(readers[:_MAX_READERS])

    def _onward(self, arrival: _Arrival) -> list[_Arrival]:
        if arrival.hops >= _MAX_HOPS:
            return []
        target = arrival.flow.target
        onward = [(flow, self._mixes_in_data(flow, arrival.flow)) for flow in self._reading[target]]
        onward += [(flow, self._is_lost_in_data(flow)) for flow in self._under[target]]
        return [
            _Arrival(flow, arrival.has_lasted or flow.lasts, arrival.is_diluted or mixes, arrival.hops + 1)
            for flow, mixes in onward
        ]

    def _mixes_in_data(self, flow: Flow, came_by: Flow) -> bool:
        """Whether a flow takes in a rank's own data, other than by the statement that the change came through."""
        statement = (came_by.file, came_by.lines)
        sources = (self._data.get(variable, ()) for variable in _materials_of(flow))
        return flow.value.is_measured or any(source != statement for some in sources for source in some)


def _materials_of(flow: Flow) -> list[Variable]:
    return [variable.of_any_family for variable in flow.value.made_of]


def _outlives_its_call(flow: Flow) -> bool:
    """Whether a function's being called once more matters to others than that caller, because of this flow."""
    return flow.lasts or flow.target.part == "in_place" or flow.target.kind == "run"
