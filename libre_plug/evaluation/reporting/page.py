"""The elements of a self-contained HTML page. All text is escaped."""

import base64
import io
from html import escape
from typing import TYPE_CHECKING

from libre_plug.evaluation.reporting.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; }
pre, .wide { overflow-x: auto; }
pre { background: #f4f4f4; padding: .8rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
img { max-width: 100%; }
"""


def render_page(title: str, *elements: str) -> str:
    body = "\n".join([render_tags("h1", [title]), *elements])
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>\n{body}\n"
        "</body></html>\n"
    )


def render_tags(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def render_list(items: list[str]) -> str:
    return f"<ul>{render_tags('li', items)}</ul>"


def render_table(table: Table) -> str:
    rows = [render_tags("th", table.header), *(render_tags("td", row) for row in table.rows)]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'{render_tags("h2", [table.title])}<div class="wide"><table>{body}</table></div>'


def render_figure(title: str, figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
    return f'{render_tags("h2", [title])}<img alt="{escape(title)}" src="{source}">'
