"""One answer in the wire shape of each API, whole or as events."""

import base64
import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

Json = dict[str, Any]


@dataclass
class Answer:
    id: str
    model: str
    input_tokens: int
    output_tokens: int
    text: str
    was_cut: bool
    chunks: int
    tool: str | None = None  # then `text` is the call's arguments
    choices: int = 1
    cost: Decimal = Decimal(0)

    def pieces(self) -> list[str]:
        size = -(-len(self.text) // self.chunks) or 1
        return [self.text[start : start + size] for start in range(0, len(self.text), size)]


def chat(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": None if answer.tool else answer.text}
    if answer.tool:
        message["tool_calls"] = [_chat_tool_call(answer)]
    choice = {"message": message, "finish_reason": _finish_reason(answer), "logprobs": None}
    return _chat_reply(answer, "chat.completion", choice) | {"usage": _chat_usage(answer)}


def chat_events(answer: Answer) -> Iterator[Json]:
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    if answer.tool:
        deltas.append({"tool_calls": [{"index": 0, **_chat_tool_call(answer)}]})
    else:
        deltas += [{"content": piece} for piece in answer.pieces()]
    for delta in (*deltas, {}):
        choice = {"delta": delta, "finish_reason": None if delta else _finish_reason(answer)}
        yield _chat_reply(answer, "chat.completion.chunk", choice)
    yield _chat_reply(answer, "chat.completion.chunk", {}) | {"choices": [], "usage": _chat_usage(answer)}


def completion(answer: Answer) -> Json:
    choice = {"text": answer.text, "finish_reason": _finish_reason(answer)}
    return _chat_reply(answer, "text_completion", choice) | {"usage": _chat_usage(answer)}


def completion_events(answer: Answer) -> Iterator[Json]:
    whole = completion(answer)
    yield {field: value for field, value in whole.items() if field != "usage"}
    yield whole | {"choices": []}


def embedding(answer: Answer) -> Json:
    usage = {"prompt_tokens": answer.input_tokens, "total_tokens": answer.input_tokens}
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
    return {"object": "list", "model": answer.model, "data": data, "usage": usage}


def _chat_reply(answer: Answer, kind: str, choice: Json) -> Json:
    choices = [{"index": index, **choice} for index in range(answer.choices)]
    return {
        "id": f"chatcmpl-{answer.id}",
        "object": kind,
        "created": 1,
        "model": answer.model,
        "choices": choices,
    }


def _chat_tool_call(answer: Answer) -> Json:
    return {
        "id": f"call_{answer.id}",
        "type": "function",
        "function": {"name": answer.tool, "arguments": answer.text},
    }


def _finish_reason(answer: Answer) -> str:
    return "length" if answer.was_cut else "tool_calls" if answer.tool else "stop"


def _chat_usage(answer: Answer) -> Json:
    read, written = answer.input_tokens, answer.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def response(answer: Answer) -> Json:
    item: Json = {"id": f"item_{answer.id}", "status": "completed"}
    if answer.tool:
        item |= {
            "type": "function_call",
            "call_id": f"call_{answer.id}",
            "name": answer.tool,
            "arguments": answer.text,
        }
    else:
        item |= {"type": "message", "role": "assistant", "content": [_output_text(answer.text)]}
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": 1,
        "model": answer.model,
        "output": [item],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "status": "incomplete" if answer.was_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.was_cut else None,
        "usage": {
            "input_tokens": answer.input_tokens,
            "output_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def unfinished(response: Json, status: str) -> Json:
    return response | {"status": status, "output": [], "usage": None, "incomplete_details": None}


def response_events(answer: Answer) -> Iterator[Json]:
    whole = response(answer)
    [item] = whole["output"]
    at = {"item_id": item["id"], "output_index": 0}
    events: list[tuple[str, Json]] = [("created", {"response": unfinished(whole, "in_progress")})]
    if answer.tool:
        events += [("output_item.added", {"output_index": 0, "item": item | {"arguments": ""}})]
        events += [("function_call_arguments.delta", at | {"delta": answer.text})]
    else:
        at |= {"content_index": 0, "logprobs": []}
        events += [("output_item.added", {"output_index": 0, "item": item | {"content": []}})]
        events += [("content_part.added", at | {"part": _output_text("")})]
        events += [("output_text.delta", at | {"delta": piece}) for piece in answer.pieces()]
        events += [("output_text.done", at | {"text": answer.text})]
    events += [
        ("output_item.done", {"output_index": 0, "item": item}),
        (whole["status"], {"response": whole}),
    ]
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def message(answer: Answer) -> Json:
    block: Json = {"type": "text", "text": answer.text}
    if answer.tool:
        block = {
            "type": "tool_use",
            "id": f"toolu_{answer.id}",
            "name": answer.tool,
            "input": json.loads(answer.text),
        }
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": [block],
        "stop_reason": "max_tokens" if answer.was_cut else "tool_use" if answer.tool else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    }


def message_events(answer: Answer) -> Iterator[Json]:
    whole = message(answer)
    start: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    empty: Json = {"input": {}} if answer.tool else {"text": ""}
    block = whole["content"][0] | empty
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    kind, field = ("input_json_delta", "partial_json") if answer.tool else ("text_delta", "text")
    for piece in answer.pieces():
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": kind, field: piece}}
    yield {"type": "content_block_stop", "index": 0}
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": answer.output_tokens}}
    yield {"type": "message_stop"}


def server_sent(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


def bedrock_frame(event: Json) -> bytes:
    fields = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def error(status: int, text: str) -> Json:
    kind = "rate_limit_error" if status == 429 else "api_error" if status >= 500 else "invalid_request_error"
    return {"type": "error", "error": {"type": kind, "message": text}}
