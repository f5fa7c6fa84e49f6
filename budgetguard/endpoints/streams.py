"""Reading usage out of a reply as it passes, in any chunking, in constant memory."""

import base64
import contextlib
import re

import msgspec

from budgetguard.endpoints.base import Reader
from budgetguard.endpoints.bodies import parse_reply

LARGEST_EVENT = 256 * 2**20

# A blank line, with any of the three line ends that server-sent events allow.
_EVENT_END = re.compile(rb"(?>\r\n|\n|\r){2}")
_DATA = re.compile(rb"(?:^|(?<=[\r\n]))data: ?([^\r\n]*)")


class Scanner:
    """Finds the events in a reply's bytes and hands them to its reader."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def is_plain(self, chunk: bytes) -> bool:
        """Whether a chunk can pass without being fed, as nearly all of a long answer can."""
        return False

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the caller should get now."""
        raise NotImplementedError

    def flush(self) -> bytes:
        """What was kept back: a stream's end mark, or an unfinished event."""
        return b""

    def end(self) -> None:
        """The body ended without an error."""
        self.reader.read_end()

    def _read(self, data: bytes) -> bool:
        if (event := parse_reply(data)) is not None:
            with contextlib.suppress(ValueError):  # a count that cannot be true
                return self.reader.read_event(event)
        self.reader.read_garbage()
        return True


class EventScanner(Scanner):
    """Server-sent events. Only whole events pass, which is all that an SDK can use."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._pending = bytearray()
        self._is_interesting = reader.marker.search
        self._is_first = True  # the first event names the reply and its tier
        self._last_was_shown = True
        self._ended_in_return = self._is_between_events = False

    def is_plain(self, chunk: bytes) -> bool:
        return self._is_between_events and chunk.endswith(b"}\n\n") and not self._is_interesting(chunk)

    def feed(self, chunk: bytes) -> bytes:
        shown = self._split(chunk)
        self._is_between_events = not (self._pending or self._is_first or self._ended_in_return)
        return shown

    def _split(self, chunk: bytes) -> bytes:
        shown = []
        if self._ended_in_return and chunk:  # an event ended between the two bytes of a line end
            self._ended_in_return = False
            if chunk.startswith(b"\n"):
                shown, chunk = [b"\n"] * self._last_was_shown, chunk[1:]
        start, search_from = 0, max(len(self._pending) - 3, 0)
        self._pending += chunk
        pending = self._pending
        if self.reader.ended or len(pending) > LARGEST_EVENT:
            return b"".join(shown) + self.flush()
        for stop in [end.end() for end in _EVENT_END.finditer(pending, search_from)]:
            event = bytes(pending[start:stop])
            self._last_was_shown = self._passes(event)
            if self.reader.ended and not self._last_was_shown:
                break  # the end mark waits until the call is settled
            shown += [event] * self._last_was_shown
            start, self._ended_in_return = stop, stop == len(pending) and event.endswith(b"\r")
            if self.reader.ended:
                break
        del pending[:start]
        return b"".join(shown)

    def _passes(self, event: bytes) -> bool:
        is_wanted = self._is_first or self._is_interesting(event) or event.find(b"[DONE]") >= 0
        if not is_wanted or not (data := b"\n".join(_DATA.findall(event))):
            return True
        if data.startswith(b"[DONE]"):
            self.reader.read_end()
            return not self.reader.ended
        self._is_first = False
        return self._read(data)

    def flush(self) -> bytes:
        rest = bytes(self._pending)
        self._pending.clear()
        return rest

    def end(self) -> None:
        """A cut stream can end without an error, so only an end mark counts, even an unfinished one."""
        if bytes(self._pending).strip() in (b"data: [DONE]", b"data:[DONE]"):
            self.reader.read_end()


class LineScanner(Scanner):
    """JSON Lines."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._pending += chunk
        if b"\n" in chunk:
            *lines, self._pending = self._pending.split(b"\n")
            for line in filter(bytearray.strip, lines):
                self._read(bytes(line))
        return chunk

    def end(self) -> None:
        self.feed(b"\n")
        super().end()


class BedrockScanner(Scanner):
    """Amazon's binary event stream, which carries Anthropic's events in base64."""

    def __init__(self, reader: Reader) -> None:
        from botocore.eventstream import EventStreamBuffer  # the SDK needs it for the same stream

        super().__init__(reader)
        self._frames = EventStreamBuffer()

    def feed(self, chunk: bytes) -> bytes:
        with contextlib.suppress(Exception):  # the SDK reports a broken frame; for us the usage is missing
            self._frames.add_data(chunk)
            for frame in self._frames:
                event = base64.b64decode(msgspec.json.decode(frame.payload).get("bytes", ""))
                if self.reader.marker.search(event):
                    self._read(event)
        return chunk


def scanner_for(reader: Reader, content_type: str, *, asked_to_stream: bool) -> Scanner | None:
    """None for a JSON reply, which is read whole."""
    if reader.is_lines:
        return LineScanner(reader)
    if "amazon.eventstream" in content_type:
        return BedrockScanner(reader)
    if "event-stream" in content_type or (asked_to_stream and "json" not in content_type):
        return EventScanner(reader)
    return None
