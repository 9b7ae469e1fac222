"""What an instance's steps and caches may take."""

import math
from typing import NamedTuple

from gpud.device.interface import LOGIT_ROWS


class Limits(NamedTuple):
    context: int
    kv_pages: int
    step_tokens: int
    sequences: int
    idle_pages: float = math.inf
    shared_prompt_tokens: int = 1024
    """The most tokens of prompts in a step while several callers use the instance."""
    state_slots: int = 0
    """For the recurrent states of running sequences, and for saved ones. 0 for a model that has none."""
    idle_states: float = math.inf
    window: int = 0
    window_pages: int = 0
    """For the layers that see only that window. 0 if they go by the same pages as the others."""
    idle_window_pages: float = math.inf

    @property
    def decode_tokens(self) -> int:
        """The most tokens of a step that only decodes, drafts included. Each may have a row of logits."""
        return min(self.step_tokens, max(self.sequences, LOGIT_ROWS))
