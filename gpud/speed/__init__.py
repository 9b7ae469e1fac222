"""One model of how long a step takes, for placement, the dry run and routers. It is pure."""
