"""A pool with several real controllers, on a real etcd."""

from tests.support.cluster import FAULTY, Pool
from tests.support.daemons import wait_for
from tests.support.etcd import free_port


class SharedPool(Pool):
    """Tokens are on. `controller` is the one that the helpers ask, which need not lead."""

    def __init__(self, daemons, etcd, *arguments, launcher=FAULTY, names=("c1", "c2"), **settings):
        """The first is started before the others, and so leads."""
        self._daemons, self._launcher, self.workers = daemons, launcher, {}
        self._arguments, self._settings = arguments, {"require_token": True, **etcd.settings} | settings
        self.controllers = {}
        self.controller = self.new_controller(names[0]).start()
        self.controller.token = self.token_file("admin").read_text().strip()
        for controller in [self.new_controller(name).launch() for name in names[1:]]:
            controller.wait_ready()

    @property
    def daemons(self):
        return [*self.controllers.values(), *self.workers.values()]

    def token_file(self, role):
        return next(iter(self.controllers.values())).folder / f"{role}.token"

    def new_controller(self, name, **settings):
        own = {"listen": f"127.0.0.1:{free_port()}", "worker": False}
        if self.controllers:
            own["token_file"] = self.token_file("admin")
        self.controllers[name] = controller = self._new(name, *self._arguments, **own | self._settings | settings)
        controller.token = self.controller.token if len(self.controllers) > 1 else None
        return controller

    def new_worker(self, name, *arguments, **settings):
        worker = super().new_worker(name, *arguments, **{"token_file": self.token_file("join")} | settings)
        worker.token = self.controller.token
        return worker

    def leader(self, asked=None):
        """Waits until a controller knows of one."""
        asked = asked or self.controller

        def leading():
            urls = [record["url"] for record in asked.items("controllers") if record["state"] == "leader"]
            return next((controller for controller in self.controllers.values() if controller.url in urls), None)

        return wait_for(leading, explain=lambda: asked.log)
