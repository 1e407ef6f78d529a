"""What a docstring says of a function and of each parameter, in Google, NumPy or Sphinx style."""

import re

import docstring_parser

# The library drops text that follows a list, so the list is cut out for it, and the rest is kept as written.
_INDENTED = r"(?:\n+[ \t]+.*)"
_PARAMETERS = re.compile(
    rf"^:param .*{_INDENTED}*\n?"
    rf"|^(?:Args|Arguments|Parameters):{_INDENTED}+\n*"
    rf"|^(?:Args|Arguments|Parameters)\n-+\n(?:[\w*]+(?:, ?\w+)*(?: ?:.*)?$(?!\n-){_INDENTED}*\n*)+",
    re.MULTILINE,
)


def split_docstring(doc: str) -> tuple[str, dict[str, str]]:
    """The text without its list of parameters, and what that list says of each."""
    listed = docstring_parser.parse("Title.\n\n" + "".join(_PARAMETERS.findall(doc))).params
    described = {
        name.strip(): " ".join(entry.description.split())
        for entry in listed
        if entry.description
        for name in entry.arg_name.split(",")  # NumPy's `x, y : int`
    }
    return (_PARAMETERS.sub("", doc) if listed else doc).strip(), described
