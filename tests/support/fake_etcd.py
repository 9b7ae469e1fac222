"""A model of etcd on the simulation's clock. tests/control/etcd/test_client.py holds it to the real one."""

import itertools

from gpud.control.etcd.client import Delete, Get, LeaseEnded, Outcome, Put, Stored


class ModelEtcd:
    def __init__(self, clock):
        self._clock, self._revision, self._lease_ids = clock, 1, itertools.count(1)
        self._keys, self._leases, self._lease_of = {}, {}, {}

    def transact(self, conditions, then, otherwise=(), patience=None):
        self._expire()
        succeeded = all(self._holds(key, expected) for key, expected in conditions.items())
        operations, found = then if succeeded else otherwise, []
        if any(isinstance(each, Put) and each.lease and each.lease not in self._leases for each in operations):
            raise LeaseEnded("etcdserver: requested lease not found")
        self._revision += any(not isinstance(each, Get) for each in operations)
        for each in operations:
            if isinstance(each, Put):
                self._keys[each.key], self._lease_of[each.key] = Stored(*each[:2], self._revision), each.lease
            elif isinstance(each, Delete):
                for key in self._range(each):
                    del self._keys[key]
            else:
                found.append([self._keys[key] for key in self._range(each)][: each.limit or None])
        return Outcome(succeeded, self._revision, found)

    def grant(self, seconds):
        lease = next(self._lease_ids)
        self._leases[lease] = seconds, self._clock()
        return lease

    def keep_alive(self, lease):
        self._expire()
        if lease in self._leases:
            self._leases[lease] = self._leases[lease][0], self._clock()
        return lease in self._leases

    def revoke(self, lease):
        self._leases.pop(lease, None)
        self._keys = {key: stored for key, stored in self._keys.items() if self._lease_of[key] != lease}
        self._revision += 1

    def compact(self, revision):
        """It keeps no history."""

    def _expire(self):
        for lease, (seconds, renewed_at) in list(self._leases.items()):
            if self._clock() >= renewed_at + seconds:
                self.revoke(lease)

    def _holds(self, key, expected):
        stored = self._keys.get(key)
        if isinstance(expected, bytes):
            return stored is not None and stored.value == expected
        return (stored.revision if stored else 0) == expected

    def _range(self, operation):
        if operation.end:
            return sorted(key for key in self._keys if operation.key <= key < operation.end)
        return [operation.key] if operation.key in self._keys else []
