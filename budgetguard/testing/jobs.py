"""The fake provider's files, batches and stored responses. Batches end when they are told to."""

import email.policy
import json
import re
from collections.abc import Callable

from budgetguard.testing import shapes
from budgetguard.testing.server import Received, Sent
from budgetguard.testing.shapes import Json

RunInBatch = Callable[[str, Json], Json]


class Jobs:
    def __init__(self, run: RunInBatch) -> None:
        self._run = run
        self.files: dict[str, bytes] = {}
        self.stored: dict[str, Json] = {}  # what a GET finds, by route
        self._endings: list[Callable[[], object]] = []

    def finish(self) -> None:
        while self._endings:
            self._endings.pop()()

    def in_background(self, response: Json) -> Json:
        route, done = f"responses/{response['id']}", response | {"background": True}
        self.stored[route] = shapes.unfinished(done, "queued")
        self._endings.append(lambda: self.stored.update({route: done}))
        return self.stored[route]

    def respond(self, route: str, request: Received) -> Sent | None:
        if request.method == "GET":
            if route in self.stored:
                return Sent.json(self.stored[route])
            named = re.fullmatch(r"files/([^/]+)/content|messages/batches/([^/]+)/results", route)
            content = named and self.files.get(named[1] or named[2])
            return (
                None if content is None else Sent(200, content, {"content-type": "application/octet-stream"})
            )
        create = {
            "files": self._upload,
            "batches": self._openai_batch,
            "messages/batches": self._anthropic_batch,
        }
        return Sent.json(create[route](request)) if route in create else None

    def _upload(self, request: Received) -> Json:
        head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
        form = email.message_from_bytes(head + request.content, policy=email.policy.HTTP)
        [content] = [part.get_payload(decode=True) for part in form.walk() if part.get_filename()]
        assert isinstance(content, bytes)
        self.files[key := f"file-{len(self.files)}"] = content
        return {"id": key, "object": "file", "bytes": len(content)}

    def _openai_batch(self, request: Received) -> Json:
        key = f"batch_{len(self.stored)}"
        batch = self.stored[f"batches/{key}"] = {"id": key, "object": "batch", "status": "in_progress"}

        def run() -> None:
            lines = [json.loads(line) for line in self.files[request.body["input_file_id"]].splitlines()]
            answers = [self._run(line["url"].removeprefix("/v1/"), line["body"]) for line in lines]
            self.files[f"file-{key}"] = _json_lines(
                [{"response": {"status_code": 200, "body": a}} for a in answers]
            )
            total = sum(answer["usage"]["total_tokens"] for answer in answers)
            read = sum(a["usage"].get("prompt_tokens") or a["usage"]["input_tokens"] for a in answers)
            usage = {"input_tokens": read, "output_tokens": total - read, "total_tokens": total}
            self.stored[f"batches/{key}"] = batch | {
                "status": "completed",
                "output_file_id": f"file-{key}",
                "usage": usage,
            }

        self._endings.append(run)
        return batch

    def _anthropic_batch(self, request: Received) -> Json:
        key = f"msgbatch_{len(self.stored)}"
        route = f"messages/batches/{key}"
        batch = self.stored[route] = {"id": key, "type": "message_batch", "processing_status": "in_progress"}

        def run() -> None:
            self.files[key] = _json_lines(
                [
                    {
                        "custom_id": line["custom_id"],
                        "result": {"type": "succeeded", "message": self._run("messages", line["params"])},
                    }
                    for line in request.body["requests"]
                ]
            )
            url = f"http://{request.headers['host']}/v1/{route}/results"
            self.stored[route] = batch | {"processing_status": "ended", "results_url": url}

        self._endings.append(run)
        return batch


def _json_lines(lines: list[Json]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()
