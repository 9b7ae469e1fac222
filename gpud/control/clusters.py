"""Creating, changing and deleting clusters."""

from gpud.control.decide.rows import ClusterRow
from gpud.control.store.store import Store
from gpud.errors import Conflict
from gpud.protocol.records import ClusterChange, NewCluster


class Clusters:
    """The named groups into which workers and models are divided."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(self, wish: NewCluster) -> None:
        with self._store.transaction():
            self._store.clusters.add(ClusterRow(name=wish.name, provider=wish.provider))

    def change(self, name: str, change: ClusterChange) -> None:
        with self._store.transaction():
            self._store.clusters.change(self._store.clusters.named(name), **change.given())

    def delete(self, name: str) -> None:
        store = self._store
        with store.transaction():
            cluster = store.clusters.named(name)
            if name == "default":
                raise Conflict("the default cluster cannot be deleted")
            members = [row.name for row in store.workers if row.cluster == name]
            members += [row.name for row in store.models.by_name.values() if row.cluster == name]
            if members:
                raise Conflict(f"cluster {name} still has workers or models: {', '.join(members)}")
            for removed in store.models:
                if removed.cluster == name:
                    store.models.change(removed, cluster="default")
            store.clusters.remove(cluster)
