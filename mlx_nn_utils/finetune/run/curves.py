"""``metrics.svg``: a chart for each metric. A plotting library would slow each run's start."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

_COLORS = {"train": "#1f77b4", "val": "#d95f02"}
_WIDTH, _HEIGHT = 640, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 24, 36, 40
_TICKS, _MOST_DOTS = 5, 50

Curve = list[tuple[float, float]]


def draw(lines: list[dict[str, Any]]) -> str:
    """Give the picture of these lines of metrics, with the loss first."""
    charts: dict[str, dict[str, Curve]] = {"loss": {}}
    for line in lines:
        for key, value in line.items():
            split, _, name = key.partition("_")
            if split in _COLORS and name != "time" and isinstance(value, (int, float)):
                curve = charts.setdefault(name, {}).setdefault(split, [])
                curve.append((line["iteration"], value))
    size = {"width": str(_WIDTH), "height": str(_HEIGHT * len(charts))}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
    SubElement(svg, "rect", size, fill="white")
    for i, (name, curves) in enumerate(charts.items()):
        _chart(SubElement(svg, "g", transform=f"translate(0 {i * _HEIGHT})"), name, curves)
    return tostring(svg).decode()


def _chart(chart: Element, name: str, curves: dict[str, Curve]) -> None:
    def text(words: str, x: float, y: float, anchor: str, color: str = "#333") -> None:
        place = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor}
        SubElement(chart, "text", place, fill=color).text = words

    points = np.array([point for curve in curves.values() for point in curve] or [(0, 0)], float)
    low, high = points.min(0), points.max(0)
    span = np.where(high > low, high - low, 1)
    origin = np.array([_LEFT, _HEIGHT - _BOTTOM])
    extent = np.array([_WIDTH - _LEFT - _RIGHT, _TOP + _BOTTOM - _HEIGHT])
    for share in np.linspace(0, 1, _TICKS):
        y, iteration = origin[1] + share * extent[1], round(low[0] + share * span[0])
        SubElement(chart, "path", d=f"M{_LEFT} {y:.1f}h{extent[0]}", stroke="#ddd")
        text(f"{low[1] + share * span[1]:.3g}", _LEFT - 8, y + 4, "end")
        x = _LEFT + (iteration - low[0]) / span[0] * extent[0]
        text(str(iteration), x, origin[1] + 16, "middle")
    text("iteration", _LEFT + extent[0] / 2, origin[1] + 32, "middle")
    for i, (split, curve) in enumerate(sorted(curves.items())):
        color, places = _COLORS[split], origin + (np.array(curve) - low) / span * extent
        text(f"{split} {name.replace('_', ' ')}", _LEFT + 180 * i, _TOP - 14, "start", color)
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        SubElement(chart, "polyline", points=line, fill="none", stroke=color)
        for x, y in places if len(places) <= _MOST_DOTS else ():
            SubElement(chart, "circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r="2.5", fill=color)
