"""A Griffe extension that shows the docstrings' examples as code in the API reference.

Griffe reads a doctest only under the heading "Examples". Under "Example" it would be Markdown.
"""

import re

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
