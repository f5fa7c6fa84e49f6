"""OpenAI decisions: questions about one input. Only input is billed."""

from budgetguard.endpoints.base import Json, Reader, entries
from budgetguard.endpoints.inputs import Inputs
from budgetguard.endpoints.openai_usage import read_usage
from budgetguard.endpoints.prompted import Prompted
from budgetguard.pricing import Model, Pass, Usage

_QUESTION = 500  # tokens of instructions around each


class DecisionsReader(Reader):
    def usage(self) -> Usage | None:
        usage = read_usage(self.reply, needs_output=False)
        if usage:
            usage.parts[0].counts["output"] = 0
            usage.largest_prompt = self.details["largest_prompt"]
        return usage


class Decisions(Prompted):
    routes = ("decisions",)
    prompt_fields = ("input",)

    def find_model(self) -> Model | None:
        if self.site.vendor.name == "openai":  # the table lists this API's prices apart
            self.site = self.site._replace(vendor=self.site.vendor._replace(name="openai-decisions"))
        return super().find_model()

    def survey(self, inputs: Inputs, tools: list[Json]) -> None:
        inputs.allowance += _QUESTION
        for question in entries(self.body, "questions"):
            inputs.add(question.get("instructions"))

    def passes(self) -> list[Pass]:
        """Each question may read the whole input."""
        return [self.one_pass(capped=0)] * max(len(entries(self.body, "questions")), 1)

    def reader(self) -> Reader:
        return DecisionsReader({"largest_prompt": self.input_bound})
