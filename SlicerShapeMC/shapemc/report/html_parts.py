"""The tables and sections that the parts of `report.html` share. The page's script makes every table sortable."""

from collections.abc import Sequence
from html import escape


def section_html(title: str, introduction: str, content: str) -> str:
    """Return a section of the page. The introduction and the content are HTML."""
    return f'<section><h2>{title}</h2><p class="lead">{introduction}</p>{content}</section>'


def table_html(
    text_headings: Sequence[str], number_headings: Sequence[str], rows: Sequence[str], element_id: str = ""
) -> str:
    """Return a table whose columns of text come first. Each row is the HTML of its cells."""
    header = [f"<th>{escape(heading)}</th>" for heading in text_headings]
    header += [f'<th class="number">{escape(heading)}</th>' for heading in number_headings]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    attribute = f' id="{element_id}"' if element_id else ""
    return (
        f'<div class="table"><table{attribute}><thead><tr>{"".join(header)}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def text_cell(text: str) -> str:
    return f"<td>{escape(text)}</td>"


def number_cell(value: float | None, number_format: str, standard_error: float | None = None) -> str:
    text = "" if value is None else with_error(value, number_format, standard_error)
    return f'<td class="number">{text}</td>'


def with_error(value: float, number_format: str, standard_error: float | None) -> str:
    """Return text such as "4.21 ± 0.35", or the value alone if it has no standard error."""
    text = format(value, number_format)
    return f"{text} ± {standard_error:#.2g}" if standard_error else text
