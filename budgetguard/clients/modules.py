"""Stand-ins for the `openai` and `anthropic` modules, whose clients are guarded."""

import importlib
import inspect
from functools import lru_cache
from types import ModuleType
from typing import Any

from budgetguard.clients.planning import Binding
from budgetguard.clients.seam import attach, drop_in

_MODULE_SETTINGS = (
    *(
        "api_key",
        "admin_api_key",
        "organization",
        "project",
        "webhook_secret",
        "base_url",
        "timeout",
        "max_retries",
    ),
    *("default_headers", "default_query", "http_client"),
    *(
        "api_type",
        "api_version",
        "azure_endpoint",
        "azure_ad_token",
        "azure_ad_token_provider",
        "bedrock_token_provider",
    ),
)


class GuardedModule(ModuleType):
    """Settings are the real module's, so `openai.api_key = ...` works as it did."""

    def __init__(self, name: str, binding: Binding) -> None:
        super().__init__(f"budgetguard.{name}")
        vars(self).update(
            _real=importlib.import_module(name), _binding=binding, _replaced={}, _module_client=(None, None)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__version__", "__all__"):
            raise AttributeError(name)
        value = getattr(self._real, name)
        if type(value).__module__ == "openai._module_client":  # openai.chat, openai.responses, ...
            return getattr(self._client(), name)
        if isinstance(value, type) and any(
            base.__name__ == "BaseClient" and "_base_client" in base.__module__ for base in value.__mro__
        ):
            return _drop_in(value, self._binding)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MODULE_SETTINGS:
            self._replaced[name] = getattr(self._real, name, None)
            setattr(self._real, name, value)
        else:
            vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        """How `mock.patch` undoes itself."""
        if name in self._replaced:
            setattr(self._real, name, self._replaced.pop(name))
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return dir(self._real)

    def _client(self) -> Any:
        """A client with the module's settings. Guarding the module's own would guard `openai` too."""
        real = self._real
        kind = next(base for base in type(real._load_client()).__mro__ if not base.__name__.startswith("_"))
        accepted = inspect.signature(kind).parameters
        settings = {
            n: v for n in _MODULE_SETTINGS if n in accepted and (v := getattr(real, n, None)) is not None
        }
        if "azure_endpoint" in settings:
            settings.pop("base_url", None)
        if self._module_client[0] != settings:
            vars(self)["_module_client"] = settings, attach(kind(**settings), self._binding)
        return self._module_client[1]


_drop_in = lru_cache(maxsize=None)(drop_in)
