"""Hooks for schemathesis. Generated names seldom exist, so most requests are given real ones, to get past a 404."""

import contextlib
import json
import os
import re
import zlib

import schemathesis

NAMES = json.loads(os.environ["REAL_NAMES"])
"""By the part of a path that comes before the name."""
SELDOM_VALID = re.compile("tool|reasoning|max_|logit_bias|stop_token")
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
VALID = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 8},
    "/v1/messages": CHAT | {"max_tokens": 8},
    "/v1/messages/count_tokens": CHAT,
}


@schemathesis.hook
def before_call(context, case, kwargs):
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if 0 < float(case.query["wait"]) <= 3600:
            case.query["wait"] = 0.01
    if not (lot := zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4):
        return
    if lot > 1 and case.path.startswith("/v1/") and isinstance(case.body, dict):
        case.body = {name: value for name, value in case.body.items() if not SELDOM_VALID.search(name)}
        case.body |= VALID.get(case.path, {})
    collection = case.path.partition("/{name}")[0].rpartition("/")[2]
    if "{name}" in case.path and collection in NAMES and case.method.upper() != "DELETE":
        case.path_parameters = case.path_parameters | {"name": NAMES[collection]}
    if "{layer}" in case.path:
        case.path_parameters = case.path_parameters | {"layer": 1}
    if isinstance(case.body, dict) and "model" in case.body and not case.path.endswith("/lease"):
        case.body = case.body | {"model": NAMES["models"]}
    if isinstance(case.body, dict) and "source" in case.body:
        case.body = case.body | {"source": NAMES["source"]}
