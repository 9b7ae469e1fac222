"""A worker's parts, put together: it follows its target, and says what it holds."""

import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from gpud import __version__
from gpud.config import Settings, join_host
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.engine.meter import Meter
from gpud.errors import NoSuchModel, NotFound, Unavailable
from gpud.experts.budget import Budget
from gpud.experts.channel.client import Channel
from gpud.experts.channel.server import ChannelServer
from gpud.experts.channel.ucx import Ucx, UcxListener
from gpud.experts.loader import Loader
from gpud.loop import Loop
from gpud.protocol.directory import ModelText, Server
from gpud.protocol.wire import DeviceInfo, Endpoint, ModelTarget, Status, Target, WorkerInfo
from gpud.sizes import parse_size
from gpud.tokens import IDENTITY, ensure_token
from gpud.worker.benchmarks import BenchmarkRunner
from gpud.worker.directory import text_of
from gpud.worker.expert_caches import ExpertCaches
from gpud.worker.external.engines import Engines
from gpud.worker.external.instance import EngineInstance
from gpud.worker.external.log import EngineLog
from gpud.worker.hardware.hardware import describe_machine, usable_cores
from gpud.worker.hardware.speed import measure_cpu, own_cores
from gpud.worker.instance import BuiltinInstance
from gpud.worker.link import Link
from gpud.worker.model import HeldModel, WorkerContext
from gpud.worker.survey import Surveyor
from gpud.worker.sync import Sync
from gpud.worker.weights.cache import WeightCache
from gpud.worker.weights.fetcher import Fetcher
from gpud.worker.weights.read_watch import ReadWatch
from gpud.worker.weights.saved import SavedCheckpoint, forget_all_but
from gpud.worker.weights.supply import ModelFiles, Supply


class WorkerAgent:
    """What a machine runs to be a worker. `records.Worker` is what the API shows of it."""

    def __init__(
        self,
        settings: Settings,
        link: Link,
        devices: Sequence[DeviceInfo],
        host: str,
        port: int,
        metrics_port: int | None,
    ) -> None:
        """Other machines reach it at `host`, and its HTTP routes at `port`."""
        identity, boot = ensure_token(settings.folder / IDENTITY), secrets.token_hex(8)
        self.sync = Sync(settings, link, self, identity, boot)
        self.directory, self.dialer = self.sync.directory, self.sync.dialer
        ucx = Ucx() if settings.channel == "ucx" else None
        self._ucx_listener = UcxListener(ucx, settings.address[0]) if ucx else None
        self._server = ChannelServer(
            settings.address[0],
            settings.channel_port,
            settings.encrypt_channel,
            boot,
            self.sync.loop.wake,
            self._ucx_listener,
        )
        self.introduction = WorkerInfo(
            name=settings.worker_name,
            cluster=settings.cluster,
            labels=settings.labels,
            proxy_mode=settings.proxy_mode,
            version=__version__,
            address=join_host(host, port),
            metrics_port=metrics_port,
            endpoint=Endpoint(
                address=f"tcp://{join_host(host, self._server.port)}",
                encrypted=settings.encrypt_channel,
                ucx=self._ucx_listener.endpoint if self._ucx_listener else None,
            ),
            guarded=settings.guarded,
            devices=list(devices),
            chosen_devices=bool(settings.devices),
            machine=describe_machine(),
            cores=own_cores(),
            backends={name: backend.offer for name, backend in settings.backends.items()},
        )
        self.target = Target()
        """The one in force."""
        self._next = self.target
        self._models: dict[tuple[int, str], HeldModel] = {}
        self._tokens: dict[int, Counter[int]] = defaultdict(Counter)
        self._tokens_lock = threading.Lock()
        # Following has its own thread, since freeing memory can take longer than a heartbeat may.
        self._follower = Loop("follower", self._follow, 1.0)
        budgets = {d.name: Budget(d.budget_bytes, lambda: loader.loop.wake()) for d in devices if not d.failure}
        loader: Loader = Loader(budgets, settings.max_loads, self.sync.loop.wake)
        channel = Channel(self.sync.loop.wake, ucx=ucx)
        self.sync.on_rejoin = self._reset_connections
        cpu = CpuOptions(settings.cpu_threads or usable_cores(), settings.cpu_bf16_prefill)
        cache = WeightCache(settings.folder / "weights", parse_size(settings.weight_cache))
        self._context = WorkerContext(
            settings,
            cpu,
            link,
            Fetcher(link, self.dialer),
            cache,
            budgets,
            loader,
            ReadWatch(),
            channel,
            self._on_change,
        )
        self._surveyor = Surveyor(
            partial(measure_cpu, cpu.threads) if "cpu" in budgets else None, channel.echo, self.sync.loop.wake
        )
        self._expert_caches = ExpertCaches(budgets, lambda name: open_device(name, cpu))
        self._engines = Engines(self._context, devices)
        self.supply = Supply(cache, self._files_of)
        self._benchmarks = BenchmarkRunner(settings, link, port, self._meter_of)
        self.loops = [self._server.loop, self._follower, loader.loop, channel.loop, self.sync.loop]
        self.loops.append(self.sync.key_loop)
        self.loops += [self._surveyor.loop, *self._benchmarks.loops]
        if ucx:
            self.loops.append(channel.links.loop)

    def set_target(self, target: Target) -> None:
        self._next = target
        self._follower.wake()

    def status(self) -> Status:
        models = self._models.values()
        return Status(
            holdings=[holding for model in models for holding in model.holdings()],
            instances=[report for model in models for report in model.instance_reports()]
            + [instance.report() for _, instance in self._engines.all],
            used_bytes={name: budget.used for name, budget in self._context.budgets.items()},
            measurements=self._surveyor.measurements,
        )

    def suspects(self) -> list[int]:
        return [peer.id for peer in self._context.channel.lost]

    def take_tokens(self) -> dict[int, dict[int, int]]:
        with self._tokens_lock:
            counts, self._tokens = self._tokens, defaultdict(Counter)
        return {model: dict(counter) for model, counter in counts.items() if counter}

    def check_joined(self) -> None:
        """Until then it knows no token and no model, and a 401 or 404 would tell a client not to try again."""
        if not self.target.version:
            raise Unavailable("the worker has not joined its controller yet")

    def instance_of(self, name: str, only: str = "") -> BuiltinInstance | EngineInstance:
        """The least busy one that serves, or the one named `only`."""
        self.check_joined()
        own = [
            instance
            for model, instance in self._instances()
            if model.name == name and only in ("", instance.target.name)
        ]
        if serving := [instance for instance in own if instance.serving]:
            return min(serving, key=lambda instance: instance.requests.count)
        numbers = {i.id for model in self.target.models if model.name == name for i in model.instances}
        if not numbers:
            raise NoSuchModel(f"worker {self.introduction.name} has no instance of a model named {name!r}", "model")
        messages = (report.message for report in self.status().instances if report.id in numbers)
        cause = next(filter(None, messages), "it is stopping")
        raise Unavailable(f"{name} does not run on worker {self.introduction.name} at present: {cause}")

    def announced(self, name: str) -> BuiltinInstance | EngineInstance | None:
        """The one for a coordinator's request: the least busy, and a retiring one only if no other runs."""
        running = [each for model, each in self._instances() if model.name == name and each.report().state == "running"]
        return min(running, key=lambda instance: (instance.target.retiring, instance.requests.count), default=None)

    def model_text(self, number: int) -> ModelText | None:
        """If it holds a part of that model, and has read its checkpoint."""
        manifests = (model.manifest for model in self._models.values() if model.target.id == number)
        return next((text_of(manifest) for manifest in manifests if manifest), None)

    def decoders(self) -> list[tuple[ModelTarget, BuiltinInstance]]:
        """The instances of the builtin backend."""
        return [(model.target, instance) for model in self._models.values() for instance in model.instances.values()]

    def meters(self) -> list[tuple[ModelTarget, str, Meter]]:
        """Of the outside engines, with their instances' names."""
        return [(model, instance.target.name, instance.meter) for model, instance in self._engines.all]

    def engine_log(self, name: str) -> EngineLog:
        if found := [instance.log for _, instance in self._engines.all if instance.target.name == name]:
            return found[-1]  # a removed model's instance may have the same name
        raise NotFound(f"worker {self.introduction.name} runs no outside engine named {name!r}")

    def batchers(self) -> list[Loop]:
        return [engine.batcher.loop for _, instance in self.decoders() if (engine := instance.engine)]

    def prepare_to_stop(self) -> None:
        self._benchmarks.stop()
        self.sync.announce_stop()

    def hand_over(self) -> None:
        """Its instances take no more requests from other daemons, and their open ones move to any that runs."""
        for _, instance in self._instances():
            instance.requests.leaving = True

    def streams_to_coordinator(self) -> bool:
        return any(instance.requests.streaming for _, instance in self._instances())

    def stop(self) -> None:
        """After `prepare_to_stop`."""
        self.sync.stop()
        self._follower.stop()
        self._surveyor.loop.stop(0)
        for model in self._models.values():
            for instance in model.instances.values():
                instance.stop(f"worker {self.introduction.name} is stopping")
        self._engines.stop()
        self._expert_caches.stop()
        self._context.loader.stop()
        self._context.channel.loop.stop()
        self._context.channel.links.loop.stop()
        self._context.channel.set_peers([])
        self._server.stop()

    def _instances(self) -> list[tuple[ModelTarget, BuiltinInstance | EngineInstance]]:
        return [*self.decoders(), *self._engines.all]

    def _files_of(self, number: int) -> ModelFiles | None:
        held = (model.files for model in self._models.values() if model.target.id == number)
        return next(held, None) or self._engines.files_of(number)

    def _meter_of(self, name: str) -> Meter | None:
        """Of a builtin instance that runs."""
        engines = (instance.engine for _, instance in self.decoders() if instance.target.name == name)
        return next((engine.batcher.meter for engine in engines if engine), None)

    def _reset_connections(self) -> None:
        """Whatever cut this worker off may have broken them unnoticed. Calls under way are sent again."""
        self._context.channel.links.reset()
        if self._ucx_listener:
            self._ucx_listener.reset()

    def _on_change(self) -> None:
        self._follower.wake()
        self.sync.loop.wake()

    def _list_own_instances(self, target: Target) -> None:
        server = Server(id=target.worker_id, name=self.introduction.name, address=self.introduction.address)
        models = [model for model in target.models if model.instances and not model.removed]
        self.directory.set_own(
            server, models, {instance.target.id for _, instance in self._instances() if instance.serving}
        )

    def _follow(self) -> None:
        target, context = self._next, self._context
        context.reads.look()
        if target.version:
            self._server.admit(target)
            self._engines.follow([model for model in target.models if model.engine])
        context.channel.caller = target.worker_id
        context.channel.set_peers(target.peers)
        wanted = {(model.id, model.fingerprint): model for model in target.models if not model.engine}
        for key in self._models.keys() - wanted.keys():
            self._models[key].close(f"{self._models[key].target.name} was removed from worker {self.introduction.name}")
        self._models = {
            key: self._models.get(key)
            or HeldModel(
                model,
                context,
                SavedCheckpoint(context.settings.folder, model) if context.settings.may_outlive_controller else None,
            )
            for key, model in wanted.items()
        }
        peers = {peer.id: peer for peer in target.peers}
        for key, model in self._models.items():
            model.follow(wanted[key], peers, target.lost)
        self._server.stores = {key: model.router.store for key, model in self._models.items() if model.router}
        self._surveyor.follow(target)
        routers = {number: model.router for (number, _), model in self._models.items() if model.router}
        running = {instance.target.id for _, instance in self.decoders() if instance.report().state == "running"}
        self._expert_caches.follow(target.models, routers, running)
        self._benchmarks.follow(target.benchmarks)
        self._list_own_instances(target)
        followed, self.target = self.target, target
        if followed is not target:
            forget_all_but(context.settings.folder, target.models)
            self.sync.loop.wake()
        for (number, _), model in self._models.items():
            for instance in model.instances.values():
                counts = instance.new_tokens()
                with self._tokens_lock:
                    self._tokens[number].update(counts)
