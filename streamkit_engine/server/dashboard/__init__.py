"""The dashboard: one page, with its style and script inside it and allowed by their hashes alone."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from starlette.responses import HTMLResponse

from ..wire import PRIVATE

_SCRIPTS = ("session", "overview", "list", "reader", "polling")


def dashboard_page() -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, headers={**PRIVATE, "Content-Security-Policy": policy})


@cache
def _page() -> tuple[str, str]:
    html, style = _read("page.html"), _read("page.css")
    script = "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    html = html.replace("<style>", f"<style>{style}").replace("</script>", f"{script}</script>")
    return html, (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )


def _read(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
