"""Placing a graph in columns from left to right, without Graphviz."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from statistics import fmean

NODE_HEIGHT = 38
ROW_GAP = 10
COLUMN_GAP = 40
WAYPOINT_HEIGHT = 2
SWEEPS = 4

Edge = tuple[str, str]


class Box:
    """A box is a node, or a waypoint that keeps a long edge clear of the nodes that it passes."""

    def __init__(self, column: int, width: float = 0, height: float = WAYPOINT_HEIGHT) -> None:
        self.column = column
        self.width = width
        self.height = height
        self.x = 0.0  # This is its left side.
        self.y = 0.0  # This is its middle.
        self.before: list[Box] = []
        self.after: list[Box] = []


class Layout:
    """A layout places a graph's nodes. Parts that no edge joins are set one below the other."""

    def __init__(self, widths: dict[str, float], edges: Iterable[Edge]) -> None:
        self.boxes: dict[str, Box] = {}
        self.routes: dict[Edge, list[Box]] = {}  # Each route runs from left to right.
        self.width = self.height = 0.0
        targets: dict[str, list[str]] = {key: [] for key in widths}
        for source, target in edges:
            if source != target:
                targets[source].append(target)
        order = _in_order(targets)
        rank = {key: index for index, key in enumerate(order)}
        columns = dict.fromkeys(order, 0)
        neighbours: dict[str, list[str]] = defaultdict(list)
        for source, ends in targets.items():
            for target in ends:
                neighbours[source].append(target)
                neighbours[target].append(source)
        for key in order:
            earlier = (columns[other] + 1 for other in neighbours[key] if rank[other] < rank[key])
            columns[key] = max(earlier, default=0)
        for key in widths:
            if key not in self.boxes:
                part = _reachable(key, neighbours)
                self._place(
                    {each: Box(columns[each], widths[each], NODE_HEIGHT) for each in part}, targets
                )

    def _place(self, boxes: dict[str, Box], targets: dict[str, list[str]]) -> None:
        self.boxes |= boxes
        columns: list[list[Box]] = [[] for _ in range(max(b.column for b in boxes.values()) + 1)]
        for box in boxes.values():
            columns[box.column].append(box)
        for source in boxes:
            for target in targets[source]:
                first, last = sorted((boxes[source], boxes[target]), key=lambda box: box.column)
                waypoints = [Box(column) for column in range(first.column + 1, last.column)]
                for waypoint in waypoints:
                    columns[waypoint.column].append(waypoint)
                route = self.routes[source, target] = [first, *waypoints, last]
                for left, right in pairwise(route):
                    left.after.append(right)
                    right.before.append(left)
        for sweep in range(2 * SWEEPS + 1):
            for column in columns[:: -1 if sweep % 2 else 1]:
                _settle(column, [box.after if sweep % 2 else box.before for box in column])
        top = min(column[0].y - column[0].height / 2 for column in columns)
        x, shift = 0.0, self.height - top
        for column in columns:
            width = max(box.width for box in column)
            for box in column:
                box.x, box.y, box.width = x, box.y + shift, width
            x += width + COLUMN_GAP
        self.width = max(self.width, x - COLUMN_GAP)
        self.height = max(c[-1].y + c[-1].height / 2 for c in columns) + 2 * ROW_GAP


def _settle(column: list[Box], pulls: list[list[Box]]) -> None:
    """Move each box level with its neighbours, as far as the others leave room."""
    wanted = {
        box: fmean(other.y for other in others) if others else box.y
        for box, others in zip(column, pulls, strict=True)
    }
    column.sort(key=wanted.__getitem__)
    floor = float("-inf")
    for box in column:
        box.y = max(wanted[box], floor + box.height / 2)
        floor = box.y + box.height / 2 + ROW_GAP
    drift = fmean(box.y - wanted[box] for box in column)
    for box in column:
        box.y -= drift


def _in_order(targets: dict[str, list[str]]) -> list[str]:
    """Order the nodes with sources before their targets, but for one edge of each cycle."""
    finished: list[str] = []
    seen: set[str] = set()
    for root in targets:
        path = [] if root in seen else [(root, iter(targets[root]))]
        seen.add(root)
        while path:
            key = next((each for each in path[-1][1] if each not in seen), None)
            if key is None:
                finished.append(path.pop()[0])
            else:
                seen.add(key)
                path.append((key, iter(targets[key])))
    return finished[::-1]


def _reachable(start: str, neighbours: dict[str, list[str]]) -> list[str]:
    found, seen = [start], {start}
    for key in found:
        fresh = [other for other in dict.fromkeys(neighbours[key]) if other not in seen]
        seen.update(fresh)
        found += fresh
    return found
