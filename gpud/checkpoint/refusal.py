"""What to say of a checkpoint that is sound, but needs another backend."""

from gpud.errors import BadCheckpoint

_OUTSIDE = "an outside engine's backend, such as `vllm` or `sglang`"


class Unsupported(BadCheckpoint):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; deploy it with {_OUTSIDE}")
        self.cause = cause


def for_experts_backend(cause: str) -> str:
    """For something around the experts that gpud's decoder cannot honour."""
    return f"{cause}; deploy it with the `experts` backend and use the transformers adapter, or with {_OUTSIDE}"
