"""`budgetguard.toml`: what it may hold, and how it is found and read."""

from budgetguard.config.loading import load_config, validate
from budgetguard.config.settings import (
    PERIODS,
    Caps,
    Config,
    EventName,
    Limits,
    ModelSettings,
    Period,
    model_family,
)

__all__ = [
    "PERIODS",
    "Caps",
    "Config",
    "EventName",
    "Limits",
    "ModelSettings",
    "Period",
    "load_config",
    "model_family",
    "validate",
]
