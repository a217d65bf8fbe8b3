"""Divides a cell's tests into parts that take about equally long.

Every part computes the division for itself, so it depends only on the set of tests and their durations, and never on
their order. Times are whole milliseconds, so that no rounding differs between machines.

The division starts from whole modules, and cuts the largest ones in two for as long as that shortens the longest part.
"""

import itertools
from typing import Dict, FrozenSet, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple

# How much longer than an even share the longest part may be before modules are cut. Without durations, the number of
# tests is only a rough guide, so less is gained by evening it out.
_TOLERANCE, _ROUGH_TOLERANCE = 0.02, 0.25
# The best placement of the longest groups is searched for, within these limits. The others are placed greedily.
_SEARCHED_GROUPS, _SEARCH_STEPS = 24, 5000


class _Group(NamedTuple):
    """Tests that go into the same part."""

    time: int  # without the set-up that they share
    tests: Tuple[str, ...]
    scopes: FrozenSet[str]  # the modules, classes and packages whose set-up they need
    divisible: bool


def divide(
    tests: Iterable[str],
    count: int,
    durations: Mapping[str, float],
    setups: Mapping[str, float],
    bundles: Mapping[str, str],
) -> List[List[str]]:
    """Return `count` sorted lists, which together have each test once.

    `setups` has the seconds that the shared fixtures of a module, class or package take, by its node id. Each part
    that has one of its tests spends them. Tests that have the same value in `bundles` are never separated.
    """
    ids = sorted(set(tests))
    planner = _Planner(ids, count, durations, setups)
    whole: Dict[Tuple[bool, str], List[str]] = {}
    for test in ids:
        whole.setdefault((test in bundles, bundles.get(test, test.partition("::")[0])), []).append(test)
    groups = [planner.make_group(members, not bundled) for (bundled, _), members in whole.items()]
    tolerance = _TOLERANCE if any(test in durations for test in ids) else _ROUGH_TOLERANCE
    return [sorted(test for group in part for test in group.tests) for part in planner.plan(groups, tolerance)]


def remove_group_name(test: str) -> str:
    """Return the id without the `@group` that xdist adds under `--dist loadgroup`."""
    position = test.rfind("@")
    return test[:position] if position > max(test.rfind("]"), test.find("::")) else test


def _list_scopes(test: str) -> List[str]:
    """Return the node ids of the directories, the module and the classes that contain a test."""
    path, *names = test.partition("[")[0].split("::")
    directories = itertools.accumulate(path.split("/"), "{}/{}".format)
    return [*directories, *list(itertools.accumulate([path, *names[:-1]], "{}::{}".format))[1:]]


class _Planner:
    def __init__(
        self, tests: Sequence[str], count: int, durations: Mapping[str, float], setups: Mapping[str, float]
    ) -> None:
        self._count = count
        known = {test: max(1, round(durations[test] * 1000)) for test in tests if test in durations}
        usual = sum(known.values()) // len(known) if known else 1000
        self._times = {test: known.get(test, usual) for test in tests}
        self._setups = {scope: round(seconds * 1000) for scope, seconds in setups.items()}
        self._scopes = {test: self._setups.keys() & _list_scopes(test) for test in tests} if setups else {}

    def make_group(self, tests: Sequence[str], divisible: bool = True) -> _Group:
        scopes = frozenset(scope for test in tests for scope in self._scopes.get(test, ()))
        return _Group(sum(self._times[test] for test in tests), tuple(tests), scopes, divisible and len(tests) > 1)

    def plan(self, groups: List[_Group], tolerance: float) -> List[List[_Group]]:
        bound = max(self._measure(groups) // self._count, max(self._times.values(), default=0))
        best = self._place(groups)
        cuts = 1
        while self._measure_longest(best) > bound * (1 + tolerance):
            # A group that is much shorter than the tolerance cannot be what stands in the way.
            candidates = [group for group in self._sort(groups) if group.divisible]
            chosen = [group for group in candidates if self._measure([group]) > bound * tolerance / 2][:cuts]
            if not chosen:
                break
            replaced = {group.tests[0]: self._cut(group) for group in chosen}
            groups = [piece for group in groups for piece in replaced.get(group.tests[0], [group])]
            parts = self._place(groups)
            if self._measure_longest(parts) < self._measure_longest(best):
                best = parts
            cuts += 1 + cuts // 2
        return best

    def _cut(self, group: _Group) -> List[_Group]:
        """Cut a group near its middle: between classes or functions if it has several, or else between parameters."""
        names = [_list_names(test) for test in group.tests]
        level = next(index for index in itertools.count() if len({name[: index + 1] for name in names}) > 1)
        before = list(itertools.accumulate(self._times[test] for test in group.tests))
        places = [index for index in range(1, len(names)) if names[index - 1][: level + 1] != names[index][: level + 1]]
        place = min(places, key=lambda index: abs(2 * before[index - 1] - group.time))
        first, second = self.make_group(group.tests[:place]), self.make_group(group.tests[place:])
        # Both halves need the set-up that they share. If that takes longer than the tests, the cut only wastes time.
        path = group.tests[0].partition("::")[0]
        repeated = sum(self._setups[scope] for scope in first.scopes & second.scopes if scope.startswith(path))
        return [first, second] if repeated < group.time else [group._replace(divisible=False)]

    def _place(self, groups: Sequence[_Group]) -> List[List[_Group]]:
        ordered = self._sort(groups)
        searched = self._search(ordered[:_SEARCHED_GROUPS])
        candidates = [self._fill([[] for _ in range(self._count)], ordered)]
        if searched:
            candidates.append(self._fill(searched, ordered[_SEARCHED_GROUPS:]))
        return min(candidates, key=self._measure_longest)

    def _fill(self, parts: List[List[_Group]], groups: Sequence[_Group]) -> List[List[_Group]]:
        """Add each group to the part that then ends first."""
        times = [self._measure(part) for part in parts]
        scopes = [{scope for group in part for scope in group.scopes} for part in parts]
        for group in groups:
            ends = [(time + self._measure_added(group, scopes[index]), index) for index, time in enumerate(times)]
            end, index = min(ends)
            times[index] = end
            parts[index].append(group)
            scopes[index] |= group.scopes
        return parts

    def _search(self, groups: Sequence[_Group]) -> Optional[List[List[_Group]]]:
        """Return a placement that beats the greedy one, if branch and bound finds one in time."""
        parts: List[List[_Group]] = [[] for _ in range(self._count)]
        limit = self._measure_longest(self._fill([[] for _ in parts], groups))
        best: Optional[List[List[_Group]]] = None
        times, steps = [0] * self._count, 0

        def visit(position: int) -> None:
            nonlocal best, limit, steps
            if position == len(groups):
                # Asking for a clear gain makes the search move on, instead of polishing one placement.
                best, limit = [list(part) for part in parts], max(times) - max(times) // 200
                return
            # Parts of equal length are taken to be interchangeable.
            for time, index in sorted({time: index for index, time in enumerate(times)}.items()):
                scopes = {scope for group in parts[index] for scope in group.scopes}
                times[index] += self._measure_added(groups[position], scopes)
                steps += 1
                if max(times) < limit and steps < _SEARCH_STEPS:
                    parts[index].append(groups[position])
                    visit(position + 1)
                    parts[index].pop()
                times[index] = time

        visit(0)
        return best

    def _sort(self, groups: Sequence[_Group]) -> List[_Group]:
        return sorted(groups, key=lambda group: (-self._measure([group]), group.tests[0]))

    def _measure_added(self, group: _Group, prepared: Set[str]) -> int:
        return group.time + sum(self._setups[scope] for scope in group.scopes - prepared)

    def _measure(self, groups: Sequence[_Group]) -> int:
        scopes = {scope for group in groups for scope in group.scopes}
        return sum(group.time for group in groups) + sum(self._setups[scope] for scope in scopes)

    def _measure_longest(self, parts: Sequence[Sequence[_Group]]) -> int:
        return max(map(self._measure, parts))


def _list_names(test: str) -> Tuple[str, ...]:
    """Return the file, the classes, the function and the parameters of a test."""
    address, bracket, parameters = test.partition("[")
    return (*address.split("::"), bracket + parameters)
