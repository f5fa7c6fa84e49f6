"""OpenAI embeddings: input and nothing else."""

from budgetguard.endpoints.base import Reader
from budgetguard.endpoints.openai_usage import read_usage
from budgetguard.endpoints.prompted import Prompted
from budgetguard.pricing import Pass, Usage


class EmbeddingsReader(Reader):
    def usage(self) -> Usage | None:
        return read_usage(self.reply, needs_output=False)


class Embeddings(Prompted):
    routes = ("embeddings",)
    prompt_fields = ("input",)

    def passes(self) -> list[Pass]:
        return [self.one_pass(capped=0)]

    def reader(self) -> Reader:
        return EmbeddingsReader()
