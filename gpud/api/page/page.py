"""The status page's own files. They hold no data, so they need no token."""

from pathlib import Path

import flask

from gpud.api.http.routing import PUBLIC, Routes

_STATIC = Path(__file__).with_name("static")
# Not guessed from the host's own table of types: a browser refuses a module that has the wrong one.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With these two the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def add_page(route: Routes) -> None:
    @route("GET /", "text/html", roles=[PUBLIC])
    def page() -> flask.Response:
        """The status page"""
        return file("index.html")

    @route("GET /static/<name>", "*/*", roles=[PUBLIC])
    def static(name: str) -> flask.Response:
        """A file of the status page"""
        return file(name)

    def file(name: str) -> flask.Response:
        response = flask.send_from_directory(_STATIC, name, mimetype=_TYPES.get(Path(name).suffix, "text/plain"))
        response.headers.update(_HEADERS)
        return response
