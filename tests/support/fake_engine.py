"""A stand-in for an outside engine. A request's `act` says how it is to misbehave."""

import argparse
import json
import os
import signal
import socketserver
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USAGE = {"prompt_tokens": 5, "completion_tokens": 7}
STUBBORN = [sys.executable, "-Sc", "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(900)"]


class Handler(BaseHTTPRequestHandler):
    sick = False

    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.reply({"version": "1.2.3"}, 500 if Handler.sick else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        act = body.get("act")
        if "FAKE_KEY" in os.environ and self.headers["Authorization"] != f"Bearer {os.environ['FAKE_KEY']}":
            return self.reply({"error": "Unauthorized"}, 401)
        if act == "refuse":
            return self.reply({"detail": f"no such thing as {os.environ.get('SECRET')}"}, 422)
        if act == "overflow":
            return self.reply({"error": {"message": "too much", "type": "exceed_context_size_error"}}, 400)
        Handler.sick |= act == "sicken"
        if act == "say":
            print(body["prompt"], flush=True)
        if body.get("stream"):
            try:
                return self.stream(act, body.get("until"), body.get("stream_options", {}))
            except ConnectionError:  # which of its kinds depends on how much the client had read
                return print("the client has left", flush=True)
        facts = {"argv": sys.argv[1:], "env": dict(os.environ), "pids": pids, "request": body, "route": self.path}
        self.reply({"choices": [{"index": 0, "text": "hello"}], "usage": USAGE, **facts})

    def stream(self, act, until, options):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b": a comment\r\n\r\n")
        for word in "abc":
            self.wfile.write(b"data: %s\r\n\r\n" % json.dumps({"choices": [{"delta": {"content": word}}]}).encode())
            if act == "die":
                os._exit(3)
        while until and not Path(until).exists():
            self.connection.settimeout(0.02)
            try:
                if not self.connection.recv(1):
                    raise ConnectionError
            except TimeoutError:
                pass
        if options.get("include_usage"):
            self.wfile.write(b"data: %s\r\n\r\n" % json.dumps({"choices": [], "usage": USAGE}).encode())
        self.wfile.write(b"data: [DONE]\r\n\r\n")


class UnixServer(socketserver.ThreadingMixIn, socketserver.UnixStreamServer):
    daemon_threads = True


parser = argparse.ArgumentParser()
parser.add_argument("path")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int)
parser.add_argument("--uds")
parser.add_argument("--fail", action="store_true")
parser.add_argument("--stubborn", action="store_true")
parser.add_argument("--escape", action="store_true")
options, _ = parser.parse_known_args()
print("starting with", dict(os.environ), flush=True)
if options.fail:
    sys.exit("out of memory")
pids = [os.getpid(), subprocess.Popen(STUBBORN).pid]
if options.escape:
    pids.append(subprocess.Popen(STUBBORN, start_new_session=True).pid)
if options.stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
server = UnixServer(options.uds, Handler) if options.uds else ThreadingHTTPServer((options.host, options.port), Handler)
server.serve_forever()
