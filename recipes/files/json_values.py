"""JSON, with a limit on nesting."""

from __future__ import annotations

import json
import re
from itertools import accumulate
from typing import Any

from resilient import InputError

MAX_DEPTH = 100
_NO_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[^"\[\]{}]+')


def parse_json(text: str, place: str) -> Any:
    """The value that `text` holds. A refusal begins with `place`."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NO_BRACKET.sub("", text))
        if any(depth > MAX_DEPTH for depth in depths):
            raise InputError(f"{place} is nested deeper than the limit of {MAX_DEPTH}")
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{place} is not valid JSON: {error}") from None
