"""Routes that can spend and have no bound. They run only under a ceiling, and settle at it."""

from typing import ClassVar

from budgetguard.endpoints.base import Endpoint, Reader, section, whole_number
from budgetguard.errors import Unbounded
from budgetguard.money import NANO
from budgetguard.pricing import Model, Pass, Usage

_CENT = NANO // 100


class CeilingReader(Reader):
    is_in_status = True

    def usage(self) -> Usage | None:
        return Usage([], is_complete=False)


class Unmetered(Endpoint):
    """Also serves any route that we have never seen."""

    routes: ClassVar[tuple[str, ...]] = (
        # OpenAI
        *("agents/sessions/*/events", "agents/environments", "agents/automations", "agents/automations/*"),
        *("agents/automations/*/invocations", "agents/automations/*/resume", "chatkit/sessions"),
        *("audio/voices", "containers", "content_provenance_checks", "evals/*/runs"),
        *("fine_tuning/jobs", "fine_tuning/jobs/*/resume", "fine_tuning/alpha/graders/run"),
        *("live/sessions", "live/sessions/*/accept", "live/sessions/*/fork"),
        *("realtime/calls", "realtime/calls/*/accept", "realtime/client_secrets", "realtime/sessions"),
        *("realtime/transcription_sessions", "realtime/translations/client_secrets"),
        *("threads/runs", "threads/*/runs", "threads/*/runs/*/submit_tool_outputs"),
        *("vector_stores", "vector_stores/*/files", "vector_stores/*/file_batches"),
        *("videos/*/remix", "videos/characters", "videos/edits", "videos/extensions"),
        # Anthropic
        *("complete", "deployments", "deployments/*", "deployments/*/run", "deployments/*/unpause"),
        *("dreams", "sessions/*/events"),
    )
    reads_body = False

    def find_model(self) -> Model | None:
        return None

    def passes(self) -> list[Pass]:
        self.need_ceiling(self.site.route, is_tool=False)
        return []

    def reader(self) -> Reader:
        return CeilingReader()


class Session(Unmetered):
    """Agent sessions, whose own budget at the provider is set from the ceiling."""

    routes = ("agents/sessions", "agents/sessions/*", "sessions", "sessions/*")
    reads_body = True

    def prepare(self, most_output: int | None) -> None:
        is_openai, is_update = self.site.route.startswith("agents"), self.site.route.endswith("*")
        field = "spend_control" if is_openai else "budget"
        self.is_free = is_update and field not in self.body
        if self.is_free or self.site.config.mode == "shadow":
            return
        self.need_ceiling(self.site.route, is_tool=False)
        cents = self.ceilings[self.site.route] // _CENT
        if not cents:
            raise Unbounded(f"The ceiling for {self.site.route} is below one cent", remedy="raise it")
        budget = section(self.body, field)
        if is_openai:
            self.edit(field, {**budget, "limit": min(cents, whole_number(budget, "limit", cents))})
        else:
            cents = min(cents, whole_number(section(budget, "max_list_cost"), "amount", cents))
            self.edit(field, {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": "USD"}})
