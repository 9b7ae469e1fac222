"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import threading
from collections import Counter

import flask
from werkzeug.serving import make_server


class Hub:
    def __init__(self):
        self.downloads = Counter()
        self.held = None
        """The name of a file whose download stops halfway, and waits for `release`."""
        self.ranges = []
        """For each download that did not begin at the start: the file, and its first byte."""
        self.peeked = Counter()
        """For each file, the bytes that were read by a range with an end. Those are no downloads."""
        self._commits = {}
        self._released = threading.Event()
        app = flask.Flask("hub")
        app.add_url_rule("/<owner>/<name>/resolve/<revision>/<path:file>", view_func=self._resolve)
        app.add_url_rule("/api/models/<owner>/<name>/revision/<revision>", view_func=self._info)
        app.add_url_rule("/api/models/<owner>/<name>/tree/<revision>", view_func=self._tree)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"

    def publish(self, repository, commit, folder):
        """Also moves `main` to it."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self._commits[repository, commit] = self._commits[repository, "main"] = commit, files

    def release(self):
        self._released.set()

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def _find(self, owner, name, revision):
        if (found := self._commits.get((f"{owner}/{name}", revision))) is None:
            code = "RevisionNotFound" if (f"{owner}/{name}", "main") in self._commits else "RepoNotFound"
            flask.abort(flask.Response(status=404, headers={"X-Error-Code": code}))
        return found

    def _info(self, **where):
        commit, files = self._find(**where)
        return {"id": "{owner}/{name}".format(**where), "sha": commit, "siblings": [{"rfilename": n} for n in files]}

    def _tree(self, **where):
        _, files = self._find(**where)
        return [{"type": "file", "path": n, "size": len(data), "oid": _digest(data)} for n, data in files.items()]

    def _resolve(self, file, **where):
        commit, files = self._find(**where)
        if file not in files:
            return "", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        data, asked = files[file], flask.request.range
        start, stop = asked.ranges[0] if asked else (0, None)
        if stop is not None:
            self.peeked[file] += stop - start
            return data[start:stop], 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"', "Content-Length": len(data) - start}
        if flask.request.method == "GET":
            self.downloads[file] += 1
        if asked:
            self.ranges.append((file, start))
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return self._send(file, data, start), 206 if asked else 200, headers

    def _send(self, file, data, start):
        middle = max(len(data) // 2, start)
        yield data[start:middle]
        if file == self.held:
            self._released.wait()
        yield data[middle:]


def _digest(data):
    """As on the hub, a large file's is its SHA-256."""
    return hashlib.new("sha256" if len(data) > 100_000 else "sha1", data).hexdigest()
