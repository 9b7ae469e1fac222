import socket
import threading
from types import SimpleNamespace

from gpud.config import Settings
from gpud.protocol.wire import Reply, Status, Target, decode
from gpud.worker.link import HttpLink
from gpud.worker.sync import Sync


def follower_with(status):
    return SimpleNamespace(
        target=Target(version="held"),
        introduction=None,
        status=status,
        suspects=list,
        take_tokens=dict,
        set_target=None,
    )


def test_a_status_is_never_older_than_the_target_that_it_acknowledges(tmp_path):
    def status():
        follower.target = Target(version="evicted")  # the follower's thread gets its turn just after the look
        return Status(used_bytes={"cpu": 1})

    reports, follower = [], follower_with(status)
    link = SimpleNamespace(exchange=lambda report: reports.append(report) or Reply(interval=1))
    Sync(Settings(data_dir=str(tmp_path)), link, follower, "identity", "boot")._step()
    assert [(report.target_version, report.status.used_bytes) for report in reports] == [("held", {"cpu": 1})]


def test_a_controller_that_closes_each_connection_is_tried_with_backoff(tmp_path, caplog):
    def hang_up():
        for _ in range(6):
            with listener.accept()[0] as line:
                line.shutdown(socket.SHUT_WR)
                while line.recv(4096):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, daemon=True).start()
        link = HttpLink([f"http://127.0.0.1:{listener.getsockname()[1]}"], "")
        sync = Sync(Settings(data_dir=str(tmp_path)), link, follower_with(Status), "identity", "boot")
        waits = [sync._step() for _ in range(6)]
    assert all(0.7 * most <= wait <= most for wait, most in zip(waits, (0.1, 0.2, 0.4, 0.8, 1.5, 1.5), strict=True))
    assert caplog.text.count("closed connection") == 1


def test_a_target_that_could_not_be_stored_is_stored_after_a_later_heartbeat(tmp_path):
    target = Target(version="new")
    replies = iter([Reply(interval=1, target=target), Reply(interval=1)])
    link, follower = SimpleNamespace(exchange=lambda _: next(replies)), follower_with(Status)
    follower.set_target = lambda _: None
    sync = Sync(Settings(data_dir=str(tmp_path), join="http://controller.invalid"), link, follower, "identity", "boot")
    (obstacle := tmp_path / "target.json").mkdir()
    assert sync._step() == 1
    obstacle.rmdir()
    sync._step()
    assert decode((tmp_path / "target.json").read_bytes(), Target) == target
