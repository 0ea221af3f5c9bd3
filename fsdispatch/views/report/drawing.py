"""A graph as SVG, and as DOT for Graphviz."""

from itertools import pairwise
from unicodedata import east_asian_width

from fsdispatch.views.report.graph import Graph, Node
from fsdispatch.views.report.layout import Box, Layout
from fsdispatch.views.report.markup import styles, tag, text
from fsdispatch.views.text import escape_controls

TITLE_LENGTH = 26
LETTER_WIDTH = 7.3  # This holds for a fixed-width font at 12 px.
MARGIN = 18
_DOT_SHAPES = {"job": "folder", "task": "box", "promise": "hexagon", "result": "ellipse"}
_DOT_COLOURS = {"done": "#d9f2e3", "failed": "#fbdcda", "running": "#dbe9fd"}


def as_svg(graph: Graph, *, standalone: bool) -> str:
    layout = Layout({key: _width(node) for key, node in graph.nodes.items()}, graph.edges)
    arrow = tag("path", "arrow", d="M0 0L7 3.5L0 7z")
    size = {"markerWidth": 7, "markerHeight": 7, "markerUnits": "userSpaceOnUse"}
    parts = [
        tag("marker", "", arrow, id="arrow", refX=7, refY=3.5, orient="auto-start-reverse", **size)
    ]
    for (source, target), tie in graph.edges.items():
        box = layout.boxes[source]
        route = layout.routes.get((source, target))
        end = "marker_start" if route and route[0] is not box else "marker_end"
        path = _curve(route) if route else _loop(box)
        parts.append(tag("path", f"edge {tie}", d=path, **{end: "url(#arrow)"}))
    parts += (_node(node, layout.boxes[key]) for key, node in graph.nodes.items())
    width, height = round(layout.width) + 4, round(layout.height) + MARGIN
    frame = {"width": width, "height": height, "viewBox": f"-2 -{MARGIN} {width} {height}"}
    if not standalone:
        return tag("svg", "graph", *parts, aria_label="Graph of tasks", **frame)
    style = tag("style", "", styles("colours", "graph"))
    return tag("svg", "graph", style, *parts, xmlns="http://www.w3.org/2000/svg", **frame) + "\n"


def as_dot(graph: Graph) -> str:
    lines = ["digraph farm {", "rankdir=LR", 'node [style=filled, fontname="sans-serif"]']
    for key, node in graph.nodes.items():
        label = "\\n".join(_quoted(line) for line in (node.title, node.detail) if line)
        colour = _DOT_COLOURS.get(node.state, "#eeeeee")
        shape = _DOT_SHAPES[node.shape]
        lines.append(f'{key} [label="{label}", shape={shape}, fillcolor="{colour}"]')
    for (source, target), tie in graph.edges.items():
        lines.append(f"{source} -> {target}{' [style=dashed]' if tie == 'starts' else ''}")
    return "\n  ".join(lines) + "\n}\n"


def _quoted(raw: str) -> str:
    """Quote a label, in which Graphviz would expand backslash escapes and HTML entities."""
    return text(raw, 80).replace("\\", "\\\\").replace("&#x27;", "'")


def _width(node: Node) -> float:
    lines = (escape_controls(node.title, TITLE_LENGTH), node.detail)
    letters = max(sum(1 + (east_asian_width(c) in "WF") for c in line) for line in lines)
    return letters * LETTER_WIDTH + 22


def _node(node: Node, box: Box) -> str:
    x, y, width, half = box.x, box.y, box.width, box.height / 2
    if node.shape == "promise":
        side = f"{width - 20:.0f}"
        outline = tag("path", d=f"M{x:.0f} {y:.0f}l10-{half}h{side}l10 {half}l-10 {half}h-{side}z")
    else:
        corner = {"job": 0, "task": 6, "result": half}[node.shape]
        outline = tag("rect", x=x, y=y - half, width=width, height=box.height, rx=corner)
    middle = x + width / 2
    title = text(node.title, TITLE_LENGTH)
    return tag(
        "g",
        f"node {node.shape} is-{node.state}",
        tag("title", "", text(f"{node.title} ({node.state})")),
        outline,
        tag("text", "", title, x=middle, y=y - 2 if node.detail else y + 4),
        tag("text", "detail", text(node.detail), x=middle, y=y + 12),
    )


def _curve(route: list[Box]) -> str:
    path = f"M{route[0].x + route[0].width:.0f} {route[0].y:.0f}"
    for left, right in pairwise(route):
        bend = (left.x + left.width + right.x) / 2
        path += f"C{bend:.0f} {left.y:.0f} {bend - 6:.0f} {right.y:.0f} {right.x:.0f} {right.y:.0f}"
        path += "" if right is route[-1] else f"h{right.width:.0f}"
    return path


def _loop(box: Box) -> str:
    return f"M{box.x + box.width / 2 + 12:.0f} {box.y - box.height / 2:.0f}c0-20-24-20-24 0"
