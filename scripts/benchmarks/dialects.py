"""The CPU time that each dialect takes for a request: reading its body, and writing a reply of 16 tokens.

    python scripts/benchmarks/dialects.py [ROUTE BODY.json]

Without arguments, the request is a chat of 10 turns with 10 tools.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from gpud.api.http.json_bodies import parse_fields, split_fields
from gpud.api.http.json_replies import _fragments
from gpud.api.inference.routes import DIALECTS
from gpud.api.inference.whole import WholeChoice
from gpud.engine.generation import Delta, EndOfChoice, TokenCounts
from gpud.engine.sampling.sampler import SampledToken, Sampling
from gpud.engine.text.events import Content

MESSAGES = [{"role": ("assistant", "user")[n % 2], "content": "Some words. " * 20} for n in range(10)]
SCHEMA = {"type": "object", "properties": {name: {"type": "string", "description": "Words."} for name in "abc"}}
FUNCTIONS = [{"name": f"f{n}", "description": "Some words. " * 10, "parameters": SCHEMA} for n in range(10)]
BODIES = {
    "/v1/completions": {"prompt": "Some words. " * 200},
    "/v1/chat/completions": {"messages": MESSAGES, "tools": [{"type": "function", "function": f} for f in FUNCTIONS]},
    "/v1/responses": {"input": MESSAGES, "tools": [{"type": "function", **f} for f in FUNCTIONS]},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9, "tools": [f | {"input_schema": SCHEMA} for f in FUNCTIONS]},
}
GENERATION = SimpleNamespace(counts=TokenCounts(9, 0, 16), reasoning_tokens=0, with_logprobs=False, scores_prompt=False)
DELTAS = [Delta(0, [Content("word ")], SampledToken(1), 0, EndOfChoice("stop") if n == 15 else None) for n in range(16)]


def milliseconds(route, body, stream):
    dialect = next(dialect for dialect in DIALECTS if dialect.path == route)
    data, choice, times = json.dumps(body | {"model": "m", "stream": stream}).encode(), WholeChoice(), []
    for delta in DELTAS:
        choice.add(delta)
    for _ in range(200):
        began = time.thread_time()
        style = dialect.parse(parse_fields(split_fields(data)), Sampling()).style
        if stream:
            list(dialect.render_stream(style, GENERATION, iter(DELTAS)))
        else:
            list(_fragments(dialect.render_whole(style, GENERATION, [choice])))
        times.append(time.thread_time() - began)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    bodies = {sys.argv[1]: json.loads(Path(sys.argv[2]).read_text())} if sys.argv[1:] else BODIES
    for route, body in bodies.items():
        whole, streamed = (milliseconds(route, body, stream) for stream in (False, True))
        print(f"{route}: {len(json.dumps(body))} bytes, whole {whole:.2f} ms, streamed {streamed:.2f} ms")
