"""Figures written directly as SVG. For a report, matplotlib takes over ten times as long as a fast analysis."""

import base64
import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

import numpy as np
from numpy.typing import ArrayLike

from chirpsift.types import Array

COLOURS = ("#1f5fa8", "#d1600b", "#22804a", "#8a4fb0")
DATA_COLOUR = "#c3c9d1"

_FONT_SIZE, _CHARACTER_WIDTH, _TICK_LENGTH = 13, 7.3, 4  # pixels
_MIN_TICK_SPACING = 30  # pixels
_IMAGE_COLOURS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    label: str | None = None  # None also omits the ticks
    is_logarithmic: bool = False

    def normalise(self, values: ArrayLike) -> Array:
        """0 at `low`, and 1 at `high`."""
        scale = np.log if self.is_logarithmic else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def choose_ticks(self, max_count: int) -> dict[str, float]:
        """The densest set of at most `max_count` round values, by their labels."""
        if self.is_logarithmic:
            exponents = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            for mantissas, stride in (((1, 2, 5), 1), ((1, 3), 1), ((1,), 1), ((1,), 2), ((1,), 4)):
                values = [mantissa * 10.0**exponent for exponent in exponents[::stride] for mantissa in mantissas]
                if len(values := [value for value in values if self.low <= value <= self.high]) <= max_count:
                    break
            return {f"{value:g}": value for value in values}
        exponent = math.floor(math.log10((self.high - self.low) / max_count))
        for step in np.multiply((1, 2, 5, 10, 20), 10.0**exponent):
            if len(indices := range(math.ceil(self.low / step), math.floor(self.high / step) + 1)) <= max_count:
                break
        decimals = max(-math.floor(math.log10(step) + 1e-9), 0)
        return {f"{index * step:.{decimals}f}": index * step for index in indices}


@dataclass
class Panel:
    """A rectangle of a figure, in pixels from its top left corner. What is drawn in it is clipped to it."""

    left: float
    top: float
    width: float
    height: float
    x: Axis
    y: Axis
    has_frame: bool = True
    elements: list[str] = field(default_factory=list)

    def _format_points(self, x: ArrayLike, y: ArrayLike, separator: str = " ") -> str:
        pixels = np.column_stack([self.x.normalise(x) * self.width, (1 - self.y.normalise(y)) * self.height])
        return separator.join(["%.1f,%.1f"] * len(pixels)) % tuple(pixels.ravel().tolist())

    def draw_line(self, x: ArrayLike, y: ArrayLike, colour: str, width: float = 1, is_dashed: bool = False) -> None:
        """The line has a gap wherever `y` is not finite."""
        x, y = np.asarray(x, float), np.asarray(y, float)
        runs = np.flatnonzero(np.diff(np.isfinite(y), prepend=False, append=False)).reshape(-1, 2)
        path = "".join(f"M{self._format_points(x[first:stop], y[first:stop])}" for first, stop in runs)
        dashes = ' stroke-dasharray="5 3"' * is_dashed
        self.elements.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}"{dashes}/>')

    def draw_region(
        self, outlines: Iterable[Array], colour: str, opacity: float = 1, outline_width: float = 0.8
    ) -> None:
        """`outlines` are closed curves of shape (points, 2). One inside another is a hole."""
        path = "".join(f"M{self._format_points(*outline.T)}Z" for outline in outlines)
        style = f'fill="{colour}" fill-opacity="{opacity:.2f}" stroke="{colour}" stroke-width="{outline_width}"'
        self.elements.append(f'<path d="{path}" fill-rule="evenodd" {style}/>')

    def draw_band(self, x: np.ndarray, lower: ArrayLike, upper: ArrayLike, colour: str) -> None:
        self.draw_region([np.column_stack([np.append(x, x[::-1]), np.append(lower, np.flip(upper))])], colour)

    def draw_histogram(self, edges: Array, heights: Array, colour: str, is_filled: bool = True) -> None:
        x, y = edges.repeat(2)[1:-1], heights.repeat(2)
        if is_filled:
            self.draw_band(x, 0 * y, y, colour)
        else:
            self.draw_line(x, y, colour, 2)

    def draw_points(self, x: ArrayLike, y: ArrayLike, colour: str, opacity: float) -> None:
        style = f'stroke="{colour}" stroke-opacity="{opacity}" stroke-width="2.5" stroke-linecap="round"'
        self.elements.append(f'<path d="M{self._format_points(x, y, "h0M")}h0" {style}/>')

    def draw_image(self, values: Array) -> None:
        """Fill the panel with `values` from 0 to 1, whose first row is the lowest."""
        source = f"data:image/png;base64,{base64.b64encode(_encode_png(values[::-1])).decode()}"
        size = f'width="{self.width:.1f}" height="{self.height:.1f}" preserveAspectRatio="none"'
        self.elements.append(f'<image {size} href="{source}"/>')

    def draw_text(self, x: float, y: float, text: str, anchor: str = "middle") -> None:
        pixels = float(self.x.normalise(x)) * self.width, float(1 - self.y.normalise(y)) * self.height
        self.elements.append(_format_text(*pixels, text, anchor))

    def draw_legend(self, colours: Mapping[str, str]) -> None:
        """One row in the top left corner. `colours` is keyed by label."""
        left = 10.0
        for label, colour in colours.items():
            self.elements.append(f'<rect x="{left:.0f}" y="10" width="18" height="6" fill="{colour}"/>')
            self.elements.append(_format_text(left + 23, 13, label, "start"))
            left += 38 + _CHARACTER_WIDTH * len(label)

    def _choose_x_ticks(self) -> dict[str, float]:
        """As many as have room for their labels."""
        for max_count in range(min(int(self.width / _MIN_TICK_SPACING), 9), 1, -1):
            ticks = self.x.choose_ticks(max_count)
            if (len(ticks) + 1) * (_CHARACTER_WIDTH * max(map(len, ticks), default=0) + 3) <= self.width:
                break
        return ticks

    def to_svg(self) -> str:
        box = f'x="{self.left:.1f}" y="{self.top:.1f}" width="{self.width:.1f}" height="{self.height:.1f}"'
        parts, bottom, tick_path = [f"<svg {box}>", *self.elements, "</svg>"], self.top + self.height, ""
        if self.x.label is not None:
            for label, value in self._choose_x_ticks().items():
                x = self.left + float(self.x.normalise(value)) * self.width
                tick_path += f"M{x:.1f},{bottom:.1f}v{_TICK_LENGTH}"
                margin = _CHARACTER_WIDTH * len(label) / 2 - 4  # a label stays clear of the next panel's
                x = min(max(x, self.left + margin), self.left + self.width - margin)
                parts.append(_format_text(x, bottom + 14, label))
            parts.append(_format_text(self.left + self.width / 2, bottom + 34, self.x.label))
        if self.y.label is not None:
            for label, value in self.y.choose_ticks(max(int(self.height / _MIN_TICK_SPACING), 3)).items():
                y = bottom - float(self.y.normalise(value)) * self.height
                tick_path += f"M{self.left:.1f},{y:.1f}h-{_TICK_LENGTH}"
                parts.append(_format_text(self.left - 7, min(max(y, self.top + 4), bottom - 4), label, "end"))
            label = _format_text(0, 0, self.y.label)
            parts.append(f'<g transform="translate(10,{self.top + self.height / 2:.1f}) rotate(-90)">{label}</g>')
        if self.has_frame:
            parts.append(f'<rect {box} fill="none" stroke="black"/><path d="{tick_path}" stroke="black"/>')
        return "".join(parts)


@dataclass(frozen=True)
class Figure:
    width: int  # pixels
    height: int
    panels: Sequence[Panel]

    def to_svg(self) -> str:
        attributes = f'width="{self.width}" height="{self.height}" viewBox="0 0 {self.width} {self.height}"'
        attributes += f' font-family="sans-serif" font-size="{_FONT_SIZE}" stroke-linejoin="round"'
        return f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>{"".join(p.to_svg() for p in self.panels)}</svg>'


def _format_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    """`y` is that of the text's centre."""
    return f'<text x="{x:.1f}" y="{y + 0.35 * _FONT_SIZE:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _encode_png(values: Array) -> bytes:
    """An image whose 256-colour palette spans `values` from 0 to 1."""
    levels, anchors = np.linspace(0, 1, 256), np.linspace(0, 1, len(_IMAGE_COLOURS))
    palette = np.column_stack([np.interp(levels, anchors, channel) for channel in _IMAGE_COLOURS.T])
    rows = np.pad((255 * values.clip(0, 1)).astype(np.uint8), ((0, 0), (1, 0)))  # each starts with filter type 0
    chunks = (
        b"IHDR" + struct.pack(">2I5B", values.shape[1], values.shape[0], 8, 3, 0, 0, 0),
        b"PLTE" + palette.astype(np.uint8).tobytes(),
        b"IDAT" + zlib.compress(rows.tobytes(), 3),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
