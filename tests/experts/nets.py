"""A caller and real channel servers in this process, on either transport."""

import functools

import numpy as np

from gpud.checkpoint.manifest import read_manifest
from gpud.device import open_device
from gpud.device.interface import CpuOptions
from gpud.experts.channel import messages
from gpud.experts.channel.cipher import Cipher, caller_of, unsealed
from gpud.experts.channel.client import Channel
from gpud.experts.channel.messages import ExpertCall, ExpertReply
from gpud.experts.channel.server import ChannelServer
from gpud.experts.channel.ucx import Ucx, UcxConnection, UcxListener
from gpud.experts.channel.zeromq import ZeromqConnection
from gpud.experts.router import Router
from gpud.experts.store import ExpertStore, Resident
from gpud.protocol.expert_set import ExpertSet
from gpud.protocol.wire import PROTOCOL, Endpoint, Peer, Target
from tests.support.daemons import CHECKPOINTS, expected, wait_for

FOLDER = CHECKPOINTS / "qwen3_moe"
MANIFEST, CASE = read_manifest(FOLDER), expected("qwen3_moe")["forward"]
X, WEIGHTS = (np.array(CASE[key], np.float32) for key in ("hidden_states", "topk_weights"))
IDS = np.array(CASE["topk_ids"], np.int32)
ALL = ExpertSet.below(16)

ucx = functools.cache(Ucx)


def store_of(numbers, device=None, store=None):
    store, device = store or ExpertStore(MANIFEST.spec), device or open_device("cpu", CpuOptions(2))
    for number in numbers:
        store.add(device, number, Resident(None, device.load(MANIFEST.layout.experts[number].under(FOLDER))))
    store.warm_up(device)
    return store


def check(router, copies=1, tolerance=1e-4):
    """The reference has five tokens, and `copies` times as many are sent."""
    output = router.forward(CASE["layer"], *(np.tile(array, (copies, 1)) for array in (X, IDS, WEIGHTS)))
    wanted = np.tile(CASE["output"], (copies, 1))
    assert (np.linalg.norm(output - wanted, axis=1) <= tolerance * np.linalg.norm(wanted, axis=1)).all()


class Net:
    def __init__(self, transport):
        self.transport, self.servers, self.listeners = transport, [], []
        self.channel = Channel(ucx=ucx() if transport == "ucx" else None)
        self._stopped = set()

    def __enter__(self):
        if self.transport == "ucx":
            self.channel.links.loop.start()
        return self

    def __exit__(self, *_):
        self.channel.loop.stop(60)
        self.channel.links.loop.stop(60)
        self.channel.set_peers([])
        for number in set(range(len(self.servers))) - self._stopped:
            self.stop(number)

    def serve(self, numbers, secret=b"", encrypted=True, transport=None):
        listener = UcxListener(ucx(), "127.0.0.1") if (transport or self.transport) == "ucx" else None
        served = ChannelServer("127.0.0.1", 0, encrypted, "boot", lambda: None, listener)
        self.servers.append(served)
        self.listeners.append(listener)
        served.stores = {(1, "print"): store_of(numbers)}
        served.admit(Target(channel_secret=secret))
        served.loop.start()
        address, number = f"tcp://127.0.0.1:{served.port}", len(self.servers)
        endpoint = Endpoint(address=address, encrypted=encrypted, ucx=listener and listener.endpoint)
        key = messages.pair_key(secret, messages.CONTROLLER)
        return Peer(id=number, name=f"w{number}", boot="boot", endpoint=endpoint, key=key, speed=10**10)

    def stop(self, number):
        self._stopped.add(number)
        self.servers[number].loop.stop(60)
        self.servers[number].stop()

    def route(self, routes, store=None, fingerprint="print", heal_seconds=0.1, settle=True):
        """With `settle`, each peer is called through the best transport from the first call on."""
        self.channel.set_peers(routes)
        if settle and self.transport == "ucx":
            wait_for(lambda: self.channel.links.through_ucx == {peer for peer in routes if peer.endpoint.ucx})
        made = Router(1, fingerprint, store or store_of([]), self.channel, heal_seconds)
        made.set_routes(routes)
        return made


def frame(*arrays, key=b"", caller=messages.CONTROLLER, encrypted=True, **fields):
    fields = {"protocol": PROTOCOL, "model": 1, "fingerprint": "print", "row": 1, "tokens": 5, "top_k": 2} | fields
    message = messages.pack(ExpertCall(**fields), arrays or (X, IDS, WEIGHTS))
    return bytes(Cipher(key, caller, "caller", encrypted).seal(message))


def exchange(peer, data):
    connection = UcxConnection(ucx(), peer.endpoint) if peer.endpoint.ucx else ZeromqConnection(peer.endpoint.address)
    try:
        connection.send(data)
        return bytes(wait_for(connection.receive, pause=0.001))
    finally:
        connection.close()


def raw_call(peer, data):
    """Only a server with the secret b"secret" may seal its reply."""
    reply = exchange(peer, data)
    if (message := unsealed(reply)) is None:
        key = messages.pair_key(b"secret", caller_of(reply))
        message = Cipher(key, 0, "caller", peer.endpoint.encrypted).open(reply)
    return messages.unpack(message, ExpertReply)[0]
