"""A mock of the coordinator (MindIE Motor), with the quirks of each protocol generation."""

import http.server
import json
import threading
import time

import requests

from gpud.control.coordinators.motor import Motor as Client


class Motor:
    """Its state and rules, without HTTP."""

    def __init__(self, generation=2, key=None):
        self.generation, self.key = generation, key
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
        if event == "set":
            self.active = {number: instance for number, instance in self.active.items() if number in instances}
        for number, instance in instances.items():
            if event == "add" or (event == "set" and number not in self.paused):
                self.active.setdefault(number, instance)  # beside a paused one, that is a second copy
            elif event == "del" and not self.active.pop(number, None):
                self.paused.pop(number, None)
            elif event == "pause" and number in self.active:
                self.paused[number] = self.active.pop(number)
            elif event == "resume" and number in self.paused:
                self.active[number] = self.paused.pop(number)
        return 200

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


class MotorServer(Motor):
    """On loopback. `status` other than 200 fails every request, and while `hung` is set none is answered."""

    def __init__(self, generation=2, key=None):
        super().__init__(generation, key)
        self.status, self.hung, self.heard, self.probes = 200, False, [], 0
        motor = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                assert self.path == "/readiness?status=normal"
                motor.probes += 1
                self.answer(motor.status, {"ready": bool(motor.active)})

            def do_POST(self):
                assert self.path == "/instances/refresh"
                body, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), motor.status
                if status == 200 and not motor.hung:
                    status = motor.refresh(body, self.headers["X-Motor-Management-Key"])
                    motor.heard.append((body["event"], [i["id"] for i in body["instances"]], time.time()))
                self.answer(status, {})

            def answer(self, status, body):
                if motor.hung:
                    self.rfile.read()
                    return
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def changes(self):
        return [(event, ids) for event, ids, _ in self.heard if event != "set"]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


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
