"""OpenAI's legacy completions, whose replies have the shape of chat's."""

from budgetguard.endpoints.base import whole_number
from budgetguard.endpoints.chat import Chat

_PROVIDER_DEFAULT = 16


class Completions(Chat):
    routes = ("completions",)
    results = {}
    prompt_fields = ()
    cap_fields = ("max_tokens",)
    smallest_cap = 0

    def prepare(self, most_output: int | None) -> None:
        super().prepare(most_output)
        if self.cap_source == "default_output_tokens":
            self.cap_source = None

    def default_cap(self) -> int:
        return _PROVIDER_DEFAULT

    def cap_field(self) -> str:
        return "max_tokens"

    def choices(self) -> int:
        prompt = self.body.get("prompt")
        is_several = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
        prompts = len(self.body["prompt"]) if is_several else 1
        return prompts * max(super().choices(), whole_number(self.body, "best_of", 1))
