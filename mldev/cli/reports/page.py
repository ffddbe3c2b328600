"""One self-contained HTML page: no scripts, and nothing fetched."""

import base64
import html
from collections.abc import Iterable

from mldev.cli.output import printable
from mldev.cli.reports.plots import Plot
from mldev.cli.reports.text import Table, Text

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 78rem; margin: 0 auto; padding: 1.5rem; overflow-wrap: break-word }
h1 { margin: 0 }
h2 { font-size: 1.05rem; margin: 0 0 .4rem }
p { margin: .25rem 0 }
.quiet { color: #555 }
dl { display: grid; grid-template-columns: fit-content(30%) minmax(0, 1fr); gap: .2rem 1rem }
dl, dd { margin: 0 }
dt { color: #555 }
.note { border-left: 4px solid #999; background: #f5f5f5; padding: .5rem .9rem; margin: .9rem 0 }
.passed { border-color: #18794e; background: #e9f6ee }
.missed { border-color: #c62a2f; background: #fdeeee }
.warning { border-color: #ad5700; background: #fff5e0 }
.plots, .tables { gap: 1.75rem 3rem; margin-top: 1.75rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)) }
.tables { display: flex; flex-wrap: wrap }
section { min-width: 0; overflow-x: auto }
/* A shadow at the right edge says that a table goes on. White that scrolls with it hides that. */
.tables section { background: linear-gradient(#fff, #fff) right / 1.5rem 100% no-repeat local,
                  linear-gradient(to left, #0005, #0000) right / 1rem 100% no-repeat }
img { width: 100% }
.key { display: inline-block; max-width: 100%; margin-right: 1rem }
.key::before { content: "\\25A0  "; color: var(--colour) }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left; border-bottom: 1px solid #e4e4e4 }
td { white-space: nowrap }
th { vertical-align: bottom }
.right { text-align: right }
@media (max-width: 36rem) {
  body { padding: .75rem }
  dl { display: block }
  dd { margin-bottom: .4rem }
  table { font-size: .75rem }
  th, td { padding: .2rem .25rem }
}
</style>
"""


def render_page(text: Text, plots: Iterable[Plot]) -> str:
    verdict = [_element("strong", text.verdict[0]), *(_element("p", v) for v in text.verdict[1:])]
    return "\n".join(
        [
            _HEAD + _element("title", f"{text.title} - mldev"),
            _element("h1", text.title),
            _element("p", text.subtitle, 'class="quiet"'),
            f'<div class="note {"passed" if text.passed else "missed"}">{"".join(verdict)}</div>',
            *(_element("p", reason, 'class="note"') for reason in text.reasons),
            *(_element("p", warning, 'class="note warning"') for warning in text.warnings),
            _element("h2", "What ran"),
            "<dl>",
            *(_element("dt", part) + _element("dd", details) for part, details in text.setup),
            '</dl><div class="plots">',
            *map(_plot, plots),
            '</div><div class="tables">',
            *map(_table, text.tables),
            "</div></html>\n",
        ]
    )


def _element(tag: str, text: str, attributes: str = "") -> str:
    """The one way that text enters the page."""
    return f"<{f'{tag} {attributes}'.strip()}>{html.escape(printable(text))}</{tag}>"


def _plot(plot: Plot) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(plot.svg).decode()}"
    keys = [_element("span", n, f'class="key" style="--colour: {c}"') for n, c in plot.legend]
    caption = _element("p", plot.caption, 'class="quiet"')
    image = f'<img alt="{html.escape(plot.title)}" src="{source}">'
    return f"<section>{_element('h2', plot.title)}{image}<p>{''.join(keys)}</p>{caption}</section>"


def _table(table: Table) -> str:
    styles = ['class="right"' if column.startswith(">") else "" for column in table.columns]

    def row(tag: str, cells: Iterable[str]) -> str:
        elements = (_element(tag, cell, style) for cell, style in zip(cells, styles, strict=True))
        return f"<tr>{''.join(elements)}</tr>\n"

    head = row("th", (column.removeprefix(">") for column in table.columns))
    body = "".join(row("td", cells) for cells in table.rows)
    return f"<section>{_element('h2', table.title)}<table>{head}{body}</table></section>"
