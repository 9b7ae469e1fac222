"""Several controllers: the one that holds a lease in etcd leads, and the others copy its database from there."""
