"""The figure that every picture is drawn on, with the colours and the lettering that they share."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Mapping
from functools import cache
from typing import Any

from matplotlib import dates, font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = {"ml": "#D55E00", "map": "#009E73", "bayes": "#0072B2"}
MARKERS = {"ml": "s", "map": "D", "bayes": "o"}
DASHES = {"ml": ":", "map": "--", "bayes": "-"}
SERIES = ("#E69F00", "#56B4E9", "#CC79A7", "#332288", "#999933", "#882255", "#44AA99", "#000000")
"""For classes, segments, chains and coefficients, which must not be taken for methods."""
INK, GREY = "#222222", "#888888"

_WIDE_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "Source Han Sans SC", "WenQuanYi Zen Hei"),
    *("PingFang SC", "Hiragino Sans GB", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS"),
)


@cache
def _fallback_fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in _WIDE_FONTS if name in installed]


class Picture(Figure):
    """A figure that pyplot does not know of: a notebook shows it once, and loops leak nothing."""

    def draw(self, renderer: RendererBase) -> None:
        for text in self.findobj(Text):
            if not text.get_text().isascii():  # Matplotlib's own font has no Chinese or Korean
                text.set_fontfamily([*dict.fromkeys([*text.get_fontfamily(), *_fallback_fonts()])])
        super().draw(renderer)

    def show(self, warn: bool = True) -> None:
        """Open the picture in a window, as `pyplot.show` does."""
        from matplotlib import pyplot

        if self.canvas.manager is None:
            adopt: Any = lambda **_: self  # noqa: E731
            pyplot.figure(FigureClass=adopt)
        pyplot.show()

    def _repr_png_(self) -> bytes:
        with io.BytesIO() as buffer:
            self.savefig(buffer, format="png")
            return buffer.getvalue()


def panels(
    count: int, columns: int, size: tuple[float, float], **sharing: Any
) -> tuple[Picture, list[Axes]]:
    """A picture of `count` panels in reading order, each of about `size` inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    inches = max(size[0] * columns, 6.4), size[1] * rows + 0.7
    figure = Picture(figsize=inches, layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06))
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color(GREY)
        panel.tick_params(color=GREY, labelsize=9)
    for panel in axes[count:]:
        panel.remove()
    return figure, axes[:count]


def plain(name: object, most: int = 40) -> str:
    """A user's name on one line of bounded length, its dollar signs not read as mathematics."""
    text = ", ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > most:  # names that share a long start tend to differ at the end
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")


def name_x(panel: Axes, name: object, values: Any) -> None:
    """Label the axis, and tick it by the calendar if the column's `values` are dates."""
    panel.set_xlabel(plain(name))
    if values.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        labels = dates.ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
        panel.xaxis.set(major_locator=locator, major_formatter=labels)


def legend(figure: Figure, entries: Mapping[str, Artist], columns: int | None = None) -> None:
    """Above the panels. Labels are given outright, so a leading underscore hides none of them."""
    fitting = int(figure.get_figwidth() / (0.75 + 0.06 * max(map(len, entries), default=0)))
    figure.legend(
        list(entries.values()),
        list(entries),
        loc="outside upper center",
        ncols=columns or max(fitting, 1),
        frameon=False,
        fontsize=9,
    )


def caption(figure: Figure, text: str) -> None:
    """Below the panels: what a reader must know to read them rightly."""
    lines = textwrap.fill(text, int(15 * figure.get_figwidth()), break_long_words=False)
    figure.supxlabel(lines, fontsize=8.5, color="#555555")
