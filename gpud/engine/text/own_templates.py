"""Chat templates for the families whose checkpoints build their prompts with code, which gpud does not run."""

from pathlib import Path

_FOLDER = Path(__file__).with_name("templates")


def own_template(family: str) -> str:
    """Empty if there is none. A file serves each `model_type` that starts with its name."""
    paths = (path for path in _FOLDER.glob("*.jinja") if f"{family}_".startswith(f"{path.stem}_"))
    return next((path.read_text("utf-8") for path in paths), "")
