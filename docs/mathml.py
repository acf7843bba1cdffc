"""A MkDocs hook that typesets formulas as MathML, so that the site loads no script for them."""

import html
import re

from latex2mathml.converter import convert

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# Without a font for mathematics, sums and brackets do not grow. Chromium knows only one by itself.
_FONTS = "'Latin Modern Math', 'STIX Two Math', 'Cambria Math', 'DejaVu Math TeX Gyre', math"


def on_page_content(page_html: str, **_: object) -> str:
    def typeset(found: re.Match[str]) -> str:
        display = "block" if found[1] == "div" else "inline"
        mathml = convert(html.unescape(found[2]), display=display)
        mathml = mathml.replace("<mi>&#x0007E;</mi>", "<mo>&#x0223C;</mo>")  # \sim is a relation
        return mathml.replace("<math ", f'<math style="font-family: {_FONTS}" ', 1)

    return _FORMULA.sub(typeset, page_html)
