"""A mock of the coordinator (MindIE Motor), with the quirks of each protocol generation."""

import contextlib
import http.client
import http.server
import json
import socket
import threading
import time

import requests

from gpud.control.coordinators.motor import Motor as Client

TRIES = 5
FAILURES_TO_BLOCK = 3


class Motor:
    """Its state and rules, without HTTP. `later` is a later version of generation 2; all of generation 3 are."""

    def __init__(self, generation=2, key=None, later=False):
        self.generation, self.key, self.later = generation, key, later or generation == 3
        self.restart()

    def restart(self):
        self.active, self.paused = {}, {}

    def ports(self):
        """Of the instances that it routes to, by id."""
        return {number: _endpoints(i)[0]["business_port"] for number, i in self.active.copy().items()}

    def refresh(self, body, key=None):
        """Returns the HTTP status."""
        if self.key and key != self.key:
            return 401
        event, instances = body["event"], {instance["id"]: instance for instance in body["instances"]}
        events = ("add", "del", "set", *(("pause", "resume") if self.generation > 1 else ()))
        if event not in events or not all(map(self._valid, instances.values())):
            return 400
        known = self.paused | self.active
        if self.generation == 3 and any(known.get(n, i)["endpoints"] != i["endpoints"] for n, i in instances.items()):
            return 409
        if event == "set":
            self.active = {number: instance for number, instance in self.active.items() if number in instances}
            if self.later:
                self.paused = {}
        for number, instance in instances.items():
            if event == "add" or (event == "set" and number not in self.paused):
                self._add(instance)
            elif event == "del" and not self.active.pop(number, None):
                self.paused.pop(number, None)
            elif event == "pause" and number in self.active:
                self.paused[number] = self.active.pop(number)
            elif event == "resume" and number in self.paused:
                self.active[number] = self.paused.pop(number)
        return 200

    def _add(self, instance):
        for pool in (self.active, self.paused) if self.later else ():
            for other in list(pool.values()):
                if other["job_name"] == instance["job_name"] and other["id"] != instance["id"]:
                    del pool[other["id"]]
        self.active.setdefault(instance["id"], instance)  # beside a paused one, that is a second copy

    def _valid(self, instance):
        ports = {"business_port", "mgmt_port"} if self.generation < 3 else {"business_port"}
        return (
            instance.keys() == {"id", "job_name", "model_name", "role", "status", "endpoints"}
            and 0 <= instance["id"] < 2**31
            and all(e.keys() == {"id", "ip", "status", *ports} for e in _endpoints(instance))
            and all(isinstance(e[port], str) for e in _endpoints(instance) for port in ports)
        )


def _endpoints(instance):
    return [endpoint for host in instance["endpoints"].values() for endpoint in host.values()]


def unreadable_metrics(text):
    """The lines of a scrape for which generation 1 drops all of it."""

    def readable(words):
        if words[:2] == ["#", "HELP"]:
            return len(words) >= 4
        if words[:2] == ["#", "TYPE"]:
            return words[3:] in (["gauge"], ["counter"], ["histogram"], ["summary"])
        return len(words) == 2 and not float(words[1]) < 0

    return [line for line in text.splitlines() if not readable(line.split())]


class MotorServer(Motor):
    """On loopback. `status` other than 200 fails every request, and while `hung` is set none is answered.

    It forwards completions too, and closes its connections to an address as soon as no active instance is there.
    """

    def __init__(self, generation=2, key=None, later=False):
        self.calls, self.failures = {}, {}
        """The port of each open connection; and by port, the failures in a row."""
        self._choosing = threading.Lock()
        super().__init__(generation, key, later)
        self.status, self.hung, self.heard, self.probes = 200, False, [], 0
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.motor = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def refresh(self, body, key=None):
        with self._choosing:
            status = super().refresh(body, key)
            for line, port in self.calls.copy().items():
                if port not in self.ports().values():
                    with contextlib.suppress(OSError):
                        line.shutdown(socket.SHUT_RDWR)
        return status

    def changes(self):
        return [(event, ids) for event, ids, _ in self.heard if event != "set"]

    @contextlib.contextmanager
    def call(self, path, body):
        """To the least busy instance. Yields the reply, whose status is 200."""
        with contextlib.ExitStack() as stack:
            with self._choosing:
                usable = [port for port in self.ports().values() if not self._blocked(port)]
                if not usable:
                    raise ConnectionError("no instance")
                port = min(usable, key=list(self.calls.values()).count)
                connection = stack.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)))
                connection.connect()
                self.calls[connection.sock] = port
                stack.callback(self.calls.pop, connection.sock)
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            reply = stack.enter_context(connection.getresponse())
            self.failures[port] = self.failures.get(port, 0) + 1 if reply.status >= 500 else 0
            if reply.status != 200:
                raise ConnectionError(f"HTTP {reply.status}")
            yield reply

    def _blocked(self, port):
        if not self.later or self.failures.get(port, 0) < FAILURES_TO_BLOCK:
            return False
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status != 200

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        motor = self.server.motor
        assert self.path == "/readiness?status=normal"
        motor.probes += 1
        self.answer(motor.status, {"ready": bool(motor.active)})

    def do_POST(self):
        motor, data = self.server.motor, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path in ("/v1/completions", "/v1/chat/completions"):
            return self.forward(data)
        assert self.path == "/instances/refresh"
        body, status = json.loads(data), motor.status
        if status == 200 and not motor.hung:
            status = motor.refresh(body, self.headers["X-Motor-Management-Key"])
            motor.heard.append((body["event"], [i["id"] for i in body["instances"]], time.time()))
        self.answer(status, {})

    def forward(self, data):
        """A request is tried again until a piece of its reply has been passed on."""
        begun, streamed = False, json.loads(data).get("stream")
        for attempt in range(TRIES):
            try:
                with self.server.motor.call(self.path, data) as reply:
                    while piece := reply.read1() if streamed else reply.read():
                        if not begun:
                            self.send_response(200)
                            self.end_headers()
                        begun = True
                        self.wfile.write(piece)
                return
            except (OSError, http.client.HTTPException):
                if begun:
                    return
                time.sleep(0.2 * 2**attempt)
        self.answer(503, {})

    def answer(self, status, body):
        if self.server.motor.hung:
            self.rfile.read()
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Wire(Client):
    """gpud's own client, joined to a Motor without a socket. `fate` says what becomes of each request."""

    def connect(self, motor, fate=lambda: "arrives"):
        self.__dict__.update(motor=motor, fate=fate, late=[])
        return self

    def exchange(self, method, path, json=None):
        fate, reply = self.fate(), requests.Response()
        if method == "GET":
            reply.status_code, reply._content = 200, b'{"ready": true}' if self.motor.active else b'{"ready": false}'
        elif fate in ("arrives", "reply is lost"):
            reply.status_code, reply._content = self.motor.refresh(json), b""
        elif fate == "is late":
            self.late.append(json)
        if fate != "arrives":
            raise requests.Timeout
        return reply
