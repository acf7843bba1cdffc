"""How a result shows itself in a notebook: as sentences, tables and figures."""

import base64
import html
from collections.abc import Iterable
from typing import Any

_MOST_ROWS = 40


class Shown:
    def _shown(self) -> Iterable[Any]:
        """Text, frames and figures, in order. With none, the notebook shows the plain `repr`."""
        return ()

    def _repr_html_(self) -> str | None:
        parts = "\n".join(map(_as_html, self._shown()))
        # Without these classes, a notebook would typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>' if parts else None


def framed(page: str) -> str:
    """A whole page, kept apart from the notebook's own styles."""
    size = 'style="width: 100%; height: 40em; border: 0"'
    return f'<iframe sandbox title="Report" {size} srcdoc="{html.escape(page)}"></iframe>'


def _as_html(part: Any) -> str:
    if isinstance(part, str):
        return f"<p>{html.escape(part)}</p>"
    if hasattr(part, "to_html"):
        return part.to_html(max_rows=_MOST_ROWS, float_format="{:.5g}".format, na_rep="")
    image = base64.b64encode(part._repr_png_()).decode()
    return f'<img alt="Figure" style="max-width: 100%" src="data:image/png;base64,{image}">'
