"""Images and PDFs that go with a row's prompt.

A request's identity holds a digest of each file, and the content is read only when the row is sent.
A URL goes to the provider as it is: we fetch nothing that a data set names.
"""

import base64
import hashlib
import os
import re
from typing import Any
from urllib.parse import urlsplit

import msgspec

from .params import structure
from .records import BadRow, shown

MAX_FILE_BYTES = 50 * 2**20
_PDF = "application/pdf"
_KINDS = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    _PDF: re.compile(rb"%PDF-"),
}
_URL = re.compile(r"(?:https?|gs)://|data:", re.IGNORECASE)


class File(msgspec.Struct, array_like=True):
    media_type: str
    url: str | None = None
    path: str | None = None
    data: bytes | None = None
    digest: str | None = None

    def _content(self) -> bytes:
        return self.data if self.data is not None else _read(str(self.path), MAX_FILE_BYTES)

    def named(self) -> str:
        """A stand-in for its URL that changes when the content does."""
        if self.url:
            return self.url
        self.digest = self.digest or hashlib.sha256(self._content()).hexdigest()
        return f"data:{self.media_type};sha256,{self.digest}"

    def loaded(self) -> str:
        """Its URL, which for a local file holds the content."""
        if self.url:
            return self.url
        content = self._content()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise BadRow(f"{self.path} has changed since the job began")
        return f"data:{self.media_type};base64,{base64.b64encode(content).decode()}"


def _read(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        raise BadRow(f"cannot read {shown(path)}: {error.strerror}") from None


def _media_type(start: bytes, size: int, name: str) -> str:
    """Going by the content keeps a data set from having any other file of ours sent away."""
    if size > MAX_FILE_BYTES:
        raise BadRow(f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    for media_type, pattern in _KINDS.items():
        if pattern.match(start):
            return media_type
    raise BadRow(f"{name} is not a PNG, JPEG, GIF, WebP or PDF file")


def files_in(cell: Any, folder: str) -> list[File]:
    """A relative path is looked for in `folder`, and then in the current one."""
    if type(cell) is str and re.match(r'\s*\[\s*["\]]', cell):
        cell = structure(cell)
    if type(cell) in (list, tuple):
        return [file for each in cell for file in files_in(each, folder)]
    if type(cell) is dict and cell.keys() & {"bytes", "path"}:  # how Hugging Face stores an image
        cell = cell.get("bytes") or cell.get("path")
    if type(cell) is bytes:
        return [File(_media_type(cell, len(cell), "the attachment"), data=cell)]
    if not isinstance(cell, str | os.PathLike | None):
        raise BadRow(f"an attachment is a path, a URL or bytes, not {shown(cell)}")
    name = os.fsdecode(cell or "").strip()
    if not name:
        return []
    return [_remote(name) if _URL.match(name) else _local(name, folder)]


def _remote(url: str) -> File:
    try:
        path = urlsplit(url[:2000]).path.lower()
    except ValueError:
        raise BadRow(f"{shown(url)} is not a valid URL") from None
    is_pdf = path.endswith(".pdf") or path.startswith((_PDF, "/pdf/"))
    return File(_PDF if is_pdf else "image", url=url)


def _local(name: str, folder: str) -> File:
    name = os.path.expanduser(name)
    path = next(filter(os.path.isfile, (os.path.join(folder, name), name)), None)
    if path is None:
        raise BadRow(f"there is no file {shown(name)}")
    return File(_media_type(_read(path, 12), os.path.getsize(path), shown(name)), path=os.path.abspath(path))


def attached(prompt: Any, files: list[File], urls: list[str], *, responses_format: bool) -> list[Any]:
    """The messages, with the files before the text of the last user message, as Chat Completions has them."""
    parts: list[Any] = []
    for file, url in zip(files, urls, strict=True):
        if file.media_type != _PDF:
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif responses_format and not url.startswith("data:"):
            parts.append({"type": "file", "file": {"file_url": url}})
        else:
            parts.append({"type": "file", "file": {"filename": "document.pdf", "file_data": url}})
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    for at in reversed(range(len(messages))):
        content = messages[at].get("content")
        if messages[at].get("role") == "user" and isinstance(content, str | list):
            own = [{"type": "text", "text": content}] if isinstance(content, str) else content
            messages[at] = messages[at] | {"content": parts + own}
            return messages
    raise BadRow("there is no user message to attach a file to")
