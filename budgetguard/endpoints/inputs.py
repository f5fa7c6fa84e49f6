"""The quick input bound: a token is at least a byte, and what is not text gets an allowance."""

import unicodedata
from typing import Any

from budgetguard.endpoints.base import Json, entries, section
from budgetguard.pricing import Model

_LOW_DETAIL_IMAGE = 5000
_INLINE_FILE = 500
_AUDIO_BYTES_PER_TOKEN = 100  # ten tokens a second, at the lowest MP3 bit rate
_ASCII = bytes(range(128))

_IMAGES = {"image", "image_url", "input_image", "computer_screenshot"}
_FILES = {"document", "file", "input_file"}
_TEXT = {
    *("message", "text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"),
    *(
        "function_call",
        "custom_tool_call",
        "computer_call",
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
    ),
    *("thinking", "redacted_thinking", "compaction", "fallback", "container_upload"),
    *(
        "tool_reference",
        "tool_addition",
        "tool_removal",
        "tool_search_call",
        "additional_tools",
        "configuration_update",
        "compaction_trigger",
    ),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
}
_TEXT_ENDINGS = ("_output", "_result", "_error", "tool_use")


class Inputs:
    """What a prompt holds, in either provider's shape."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.media_bytes = 0  # of the request, which are not read as text
        self.images = self.image_tokens = 0
        self.audio_tokens = 0
        self.allowance = 0  # tokens that the provider adds around what was sent
        self.pdfs: list[str] = []
        self.is_hidden = False  # the provider has input that the request only points to
        self.has_hidden_audio = self.has_citations = self.asks_for_compaction = False
        self.cache_lifetimes: set[str] = set()
        self.tools: list[Any] = []  # declared inside the conversation

    def add(self, content: Any) -> None:
        for item in content if type(content) is list else (content,):
            if type(item) is dict and not (len(item) == 2 and type(item.get("content")) is str):  # plain text
                self._add_item(item)

    def note_caching(self, item: Json) -> None:
        for field in ("cache_control", "prompt_cache_breakpoint", "prompt_cache_options"):
            if item.get(field):
                self.cache_lifetimes.add(str(section(item, field).get("ttl") or "short"))

    def _add_item(self, item: Json) -> None:
        kind = item.get("type")
        if type(kind) is not str:
            kind = "message" if "role" in item or "id" not in item else "item_reference"
        self.note_caching(item)
        if ("tools" in item or "tool" in item) and kind != "mcp_list_tools":
            self._add_tools(item)
        self.asks_for_compaction |= kind == "compaction_trigger"
        if kind in _IMAGES:
            self._add_image(item)
        elif kind in _FILES:
            self._add_file(item)
        elif kind == "input_audio":
            self._add_audio(item)
        elif (
            kind in _TEXT
            or kind.endswith(_TEXT_ENDINGS)
            or (kind == "reasoning" and item.get("encrypted_content"))
        ):
            if item.get("audio"):  # an earlier spoken answer, by id
                self.is_hidden = self.has_hidden_audio = True
            for field in ("content", "output", "tool_changes"):
                if type(item.get(field)) in (list, dict):
                    self.add(item[field])
        else:  # a reference to something stored, or a kind that we have never seen
            self.is_hidden = True

    def _add_tools(self, item: Json) -> None:
        changes = section(item, "tools")
        declared = [*entries(changes, "add"), *entries(changes, "replace"), section(item, "tool")]
        self.tools += [change["definition"] for change in declared if "definition" in change]
        self.tools += entries(item, "tools")

    def _add_image(self, item: Json) -> None:
        holder = section(item, "image_url") or section(item, "source") or item
        data = holder.get("url") or holder.get("data") or holder.get("image_url")
        self.media_bytes += len(data) if isinstance(data, str) else 0
        self.images += 1
        is_low = holder.get("detail") == "low" and self._model.is_openai
        self.image_tokens += _LOW_DETAIL_IMAGE if is_low else self._model.image_tokens

    def _add_file(self, item: Json) -> None:
        holder = section(item, "file") or section(item, "source") or item
        data = holder.get("file_data") or holder.get("data")
        self.allowance += _INLINE_FILE
        if section(item, "citations").get("enabled"):  # each sentence gets a marker
            self.has_citations = True
            self.allowance += len(data) if isinstance(data, str) and holder.get("type") == "text" else 0
        if holder.get("type") in ("text", "content"):
            self.add(holder.get("content"))
        elif not isinstance(data, str):
            self.is_hidden = True
        elif not data.startswith("data:text/"):
            self.media_bytes += len(data)
            payload = data[data.find(",", 0, 200) + 1 :]
            if payload.startswith("JVBER"):  # "%PDF" in base64
                self.pdfs.append(payload)
            else:  # compressed, so its size says nothing
                self.is_hidden = True

    def _add_audio(self, item: Json) -> None:
        data = section(item, "input_audio").get("data") or item.get("audio_url")
        if isinstance(data, str):
            self.media_bytes += len(data)
            self.audio_tokens += len(data) * 3 // 4 // _AUDIO_BYTES_PER_TOKEN + 50
        else:
            self.is_hidden = self.has_hidden_audio = True


def growth_when_normalised(raw: bytes) -> int:
    """Some tokenizers first apply NFKC, under which one character can become eighteen."""
    if raw.isascii():
        return 0
    rest = raw.translate(None, _ASCII)
    return max(len(unicodedata.normalize("NFKC", rest.decode(errors="ignore")).encode()) - len(rest), 0)
