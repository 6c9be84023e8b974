"""Pieces of HTML. Whatever comes from a run's files passes through `text`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

LONGEST_TEXT = 3000
ACTIONS = ("retry", "drop_samples", "skip", "change_precision", "resync", "rollback", "restart", "stop")


class Markup(str):
    """HTML that was built here, and so is not escaped again."""


def figure(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if abs(value) < 1e9 and value == int(value):
        return f"{int(value):,}"
    return f"{value:.4g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def text(value: object, longest: int = LONGEST_TEXT) -> str:
    if isinstance(value, Markup):
        return value
    plain = figure(value) if isinstance(value, float) else "" if value is None else str(value)
    return html.escape(plain if len(plain) <= longest else plain[:longest] + "…")


def action_class(action: str) -> str:
    return action if action in ACTIONS else "other"


def badge(action: str, label: str | None = None) -> Markup:
    return Markup(f'<span class="badge {action_class(action)}">{text(label or action)}</span>')


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> str:
    head = "".join(f"<th>{text(cell)}</th>" for cell in header)
    labels = [f' data-label="{text(name)}"' for name in header] if kind else []  # for a window too narrow for columns
    body = ""
    for row in rows:
        cells = (f"<td{label}>{text(cell)}</td>" for cell, label in zip(row, chain(labels, repeat(""))))
        body += f"<tr>{''.join(cells)}</tr>"
    return (
        f'<div class="scroll"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>' if words else ""


def section(title: str, body: str) -> str:
    """Nothing when there is no body."""
    anchor = title.lower().replace(" ", "-")
    return f'<section id="{anchor}"><h2>{title}</h2>{body}</section>\n' if body else ""
