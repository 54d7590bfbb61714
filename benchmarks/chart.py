"""Messages per second as an SVG: a row of bar charts for each scenario, one for each broker."""

from html import escape

from benchmarks.contenders import BROKERS
from benchmarks.results import Results, number
from benchmarks.scenarios import SCENARIOS

CHARTED = ("noop", "wait", "plain", "retry", "publish-many")
WIDTH, LABEL, BAR, LINE, MARGIN = 330, 100, 160, 20, 16
COLOURS = {"workerkit": "#1f6feb", "workerkit-run": "#1f6feb", "bare": "#d0d7de"}
PEER_COLOUR = "#8c959f"


def chart(results: Results) -> str | None:
    """None if the results hold nothing to draw."""
    shapes: list[str] = []
    top, columns = MARGIN, 0
    for scenario in SCENARIOS:
        if scenario.name not in CHARTED:
            continue
        panels = {
            broker: rates for broker in BROKERS if (rates := _rates(results, scenario.name, broker))
        }
        if not panels:
            continue
        shapes.append(_text(MARGIN, top, f"{scenario.title} (messages/s)", 'font-weight="bold"'))
        for column, (broker, rates) in enumerate(panels.items()):
            shapes += _panel(MARGIN + column * WIDTH, top + LINE, broker, rates)
        top += (max(map(len, panels.values())) + 3) * LINE
        columns = max(columns, len(panels))
    if not shapes:
        return None
    size = f'width="{columns * WIDTH + 2 * MARGIN}" height="{top}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"'
            ' font-size="12" role="img">',
            "<title>Messages per second, by scenario, broker and library</title>",
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _rates(results: Results, scenario: str, broker: str) -> list[tuple[float, str]]:
    table = results.get((scenario, broker), {})
    rates = [(rate, name) for name, series in table.items() if (rate := series.median("rate"))]
    return sorted(rates, reverse=True)


def _panel(left: int, top: int, broker: str, rates: list[tuple[float, str]]) -> list[str]:
    start = left + LABEL
    shapes = [_text(start, top, broker, 'font-style="italic"')]
    for row, (rate, name) in enumerate(rates, 1):
        y, length = top + row * LINE, round(BAR * rate / rates[0][0], 1)
        colour = COLOURS.get(name, PEER_COLOUR)
        shapes += [
            _text(start - 6, y, "bare loop" if name == "bare" else name, 'text-anchor="end"'),
            f'<rect x="{start}" y="{y}" width="{length}" height="{LINE - 5}" fill="{colour}"/>',
            _text(start + length + 5, y, number(rate)),
        ]
    return shapes


def _text(x: float, top: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{top + 12}" {style}>{escape(words)}</text>'
