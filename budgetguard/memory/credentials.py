"""Finding credentials by their shape, offline."""

import functools
import re

# detect-secrets' other plugins go by entropy, keywords or a loose shape, and so flag hashes, ids and prose.
_PLUGINS = """AWSKeyDetector AzureStorageKeyDetector BasicAuthDetector CloudantDetector
    DiscordBotTokenDetector GitHubTokenDetector GitLabTokenDetector IbmCosHmacDetector MailchimpDetector
    NpmDetector OpenAIDetector PrivateKeyDetector PypiTokenDetector SendGridDetector SlackDetector
    SoftlayerDetector SquareOAuthDetector StripeDetector"""
_NEWER = {
    "Anthropic Key": r"sk-ant-[a-z]+\d\d-[\w-]{32}",
    "OpenAI Token": r"sk-(?:proj|svcacct|admin)-(?=[\w-]{0,40}[A-Z])[\w-]{40}",
    "GitHub Token": r"github_pat_\w{22}_\w{59}",
    "Google API Key": r"(?<![\w-])AIza[\w-]{35}(?![\w-])",
    "JSON Web Token": r"eyJ[\w-]{10,}\.eyJ[\w-]{8}",
    "Bearer Token": r"(?i:authorization)\W{1,4}(?i:bearer) (?=[\w.~+/-]{0,40}\d)[\w.~+/-]{20}",
    "Private Key": "BEGIN ENCRYPTED PRIVATE KEY",
}
_REACH = 512  # the longest match that is sure to be found


@functools.cache
def _patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Only the plugins' patterns: their scanner has global settings, and verifies over the network."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    patterns = [(name, re.compile(pattern, re.ASCII)) for name, pattern in _NEWER.items()]
    plugins: dict[str, type] = get_mapping_from_secret_type_to_class()
    for name, plugin in plugins.items():
        for pattern in plugin().denylist if plugin.__name__ in _PLUGINS.split() else ():
            if "ASIA" in pattern.pattern:  # a key id of AWS, and not ASIAPACIFICHEADQUARTERS
                pattern = re.compile(f"(?<![A-Z0-9]){pattern.pattern}(?![A-Z0-9])")
            patterns.append((name, pattern))
    return patterns


def credential_in(text: str) -> str | None:
    """The type of a credential that the text holds."""
    # Some patterns backtrack on runs of spaces and on long lines, so they get neither.
    text = " ".join(text.split())
    for start in range(0, max(len(text) - _REACH, 1), _REACH):
        for name, pattern in _patterns():
            if pattern.search(text, start, start + 2 * _REACH):
                return name
    return None
