"""What we need to know about each of the two SDKs."""

import re
import sys
from functools import cache

from budgetguard.errors import ConfigError, Refused

OLDEST = {"openai": (2, 54), "anthropic": (0, 125)}
_CLOUDS = {"Azure": "azure", "Foundry": "azure", "Bedrock": "aws", "Vertex": "google"}


class Sdk:
    def __init__(self, name: str) -> None:
        module = sys.modules[name]
        version, oldest = module.__version__, OLDEST[name]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            raise ConfigError(
                f"{name} {version} is too old to guard; upgrade it to {oldest[0]}.{oldest[1]} or later"
            )
        self.name = name
        self.error: type[Exception] = module.OpenAIError if name == "openai" else module.AnthropicError
        self._flavoured: dict[type, type[Refused]] = {}

    def vendor_of(self, client: object) -> str:
        """Who bills this client where its address does not say."""
        names = " ".join(
            kind.__name__ for kind in type(client).__mro__ if kind.__module__.startswith(self.name)
        )
        return next((vendor for cloud, vendor in _CLOUDS.items() if cloud in names), self.name)

    def bypasses_send(self, client: object) -> bool:
        """OpenAI's X.509 identity talks to the transport directly."""
        identity = getattr(client, "workload_identity", None)
        return isinstance(identity, dict) and identity.get("type") == "x509"

    def flavour(self, refusal: Refused) -> Refused:
        """Also make it the SDK's own error, or the SDK retries it and reports a connection error."""
        kind = type(refusal)
        if kind not in self._flavoured:
            members = {"_sdk_flavour": True, "__module__": kind.__module__}
            self._flavoured[kind] = type(kind.__name__, (kind, self.error), members)
        flavoured = self._flavoured[kind](*refusal.args)
        vars(flavoured).update(vars(refusal))
        return flavoured


_named = cache(Sdk)


def sdk_of(client: object) -> Sdk:
    for kind in type(client).__mro__:
        package, _, module = kind.__module__.partition(".")
        if package in OLDEST and module == "_base_client":
            return _named(package)
    raise ConfigError(f"wrap() takes an OpenAI or Anthropic client, not {type(client).__name__}")
