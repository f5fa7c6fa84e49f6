"""Events as signed posts, in the Standard Webhooks form, with a `text` field that Slack shows."""

import base64
import hmac
import html
import logging
import os
import time
import urllib.request
from typing import TYPE_CHECKING, Any

import msgspec
import tenacity

from budgetguard.errors import ConfigError
from budgetguard.ledger.scopes import new_id

if TYPE_CHECKING:
    from budgetguard.events import Event

log = logging.getLogger("budgetguard")

SECRET_VARIABLE = "BUDGETGUARD_WEBHOOK_SECRET"
_QUIET_SECONDS = 60


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        """urllib would repeat the post as a GET, without its body, and call that a success."""


class Webhook:
    def __init__(self, url: str) -> None:
        self._url, self._opener = url, urllib.request.build_opener(_NoRedirects)
        self._told: set[tuple[str, str]] = set()
        self._quiet_until = 0.0
        secret = os.environ.get(SECRET_VARIABLE, "")
        try:
            self._key = base64.b64decode(secret[6:]) if secret.startswith("whsec_") else secret.encode()
        except ValueError:
            raise ConfigError(f"{SECRET_VARIABLE} starts with whsec_, but the rest is not base64") from None

    def __call__(self, event: "Event") -> None:
        if self._is_repeat(event):
            return
        text = html.escape(event.message, quote=False)  # Slack reads <...> as a mention or a link
        body = msgspec.json.encode(
            {"text": text, "type": event.name, "timestamp": event.at, "data": event.facts}
        )
        try:
            self._post(new_id("msg"), body)
        except OSError as error:  # its text could hold the address, which is a secret
            log.warning("The webhook failed: %s", getattr(error, "code", type(error).__name__))

    def _is_repeat(self, event: "Event") -> bool:
        """Events that can come in floods are posted once a minute for each cause and budget."""
        if event.name in ("threshold", "approval"):
            return False
        if time.monotonic() >= self._quiet_until:
            self._told, self._quiet_until = set(), time.monotonic() + _QUIET_SECONDS
        budget = str(event.facts.get("budget") or event.facts.get("tenant"))
        # Every call can be a task of its own, so all tasks count as one budget.
        subject = event.facts.get("error", event.name), "task" if budget.startswith("task ") else budget
        is_repeat = subject in self._told
        self._told.add(subject)
        return is_repeat

    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda e: (code := getattr(e, "code", 500)) >= 500 or code == 429),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(multiplier=0.5),
        reraise=True,
    )
    def _post(self, message_id: str, body: bytes) -> None:
        timestamp = str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
        }
        if self._key:
            digest = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(digest).decode()}"
        self._opener.open(urllib.request.Request(self._url, body, headers), timeout=10).close()
