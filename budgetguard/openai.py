"""`from budgetguard import openai`: the SDK's module, with every client guarded."""

import sys
from typing import TYPE_CHECKING

from budgetguard.clients.modules import GuardedModule
from budgetguard.default import binding

if TYPE_CHECKING:
    from openai import *  # noqa: F403

sys.modules[__name__] = GuardedModule("openai", binding)
