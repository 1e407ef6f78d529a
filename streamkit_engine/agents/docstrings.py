"""What a docstring says of a function and of each parameter, in Google, NumPy or Sphinx style."""

import re
from collections.abc import Collection

_HEADING = re.compile(r"^(?:Args|Arguments|Parameters)(?::|\n-+)\n", re.MULTILINE)
_SPHINX = re.compile(r"^:param (?:[^:\n]+ )?(\w+):(.*(?:\n[ \t]+.*)*)\n?", re.MULTILINE)
_GOOGLE_ENTRY = re.compile(r"([ \t]+)(?P<name>\w+)(?: \(.*?\))?:(?P<text>.*(?:\n\1[ \t]+.*)*)\n*")
_NUMPY_ENTRY = re.compile(r"(?P<name>\w+)(?: ?:.*)?(?P<text>(?:\n[ \t]+.*)+)\n*")


def split_docstring(doc: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """The text without its list of parameters, and the description of each of `names` that has one."""
    entries = dict(_SPHINX.findall(doc))
    doc = _SPHINX.sub("", doc)
    if heading := _HEADING.search(doc):
        pattern, end = _GOOGLE_ENTRY if ":" in heading[0] else _NUMPY_ENTRY, heading.end()
        while entry := pattern.match(doc, end):
            entries[entry["name"]], end = entry["text"], entry.end()
        if entries:
            doc = doc[: heading.start()] + doc[end:]
    return doc.strip(), {name: " ".join(text.split()) for name, text in entries.items() if name in names}
