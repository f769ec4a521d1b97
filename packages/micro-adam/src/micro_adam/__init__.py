"""Adam in little memory."""

from micro_adam.optimizer import MicroAdam

__all__ = ["MicroAdam"]
