"""What the probe knows of its process's part in an inference engine."""

from typing import Any, Dict, List, Optional, Tuple

DETAILS_A_TICK = 20
"""How many of a library's collectives get their size and call site recorded in one tick of the probe's thread."""


class EngineState:
    def __init__(self) -> None:
        self.library: Optional[str] = None
        self.only_serves = False
        """Whether the process does nothing but run an engine's loop. One that trains may hold an engine too."""
        self.instances: List[Tuple[Any, Any]] = []
        """Each object that holds requests, as its row and a weak reference."""
        self.steps: Optional[int] = None
        self.tokens = 0
        self.empty_steps = 0
        self.empty_step_at: Optional[float] = None
        self.control_calls = 0
        self.call: Optional[str] = None
        self.call_began_at: Optional[float] = None
        self.calls_begun = 0
        self.is_in_call = False
        self.is_stepping = False
        """Whether the worker's last call was a part of a model's step."""
        self.trial_calls = 0
        """How many of torch's collectives the worker's first steps made."""
        self.steps_call_torch = False
        """Whether that was more than one a step."""
        self.is_the_users: Dict[str, bool] = {}
        """Whether the calls of each name run the user's code."""
        self.details_left = DETAILS_A_TICK
