"""OpenAI's images, speech, transcription and video."""

import contextlib
import io
import math

from budgetguard.endpoints.base import Endpoint, Json, Reader, entries, reported, section, whole_number, word
from budgetguard.endpoints.bodies import open_upload, uploads
from budgetguard.endpoints.ceilings import CeilingReader
from budgetguard.endpoints.openai_usage import read_usage
from budgetguard.pricing import Model, Part, Pass, Usage

# Output tokens of the largest standard size on the gpt-image-1 models, by quality.
_IMAGE_TOKENS = {"low": 408, "medium": 1584, "high": 6240, "auto": 6240}
_STANDARD_SIZES = ("auto", "1024x1024", "1024x1536", "1536x1024")
_IMAGE_PLANNING_TOKENS = 2000  # the text that a model may write beside an image, and its previews
_REFERENCE_IMAGE_TOKENS = 11_000

_SLOWEST_AUDIO = 750  # bytes a second: Opus at 6 kbit/s
_TRANSCRIPT_TOKENS, _SECONDS_PER_RUN = 2000, 600

_LARGE_VIDEO = 1280 * 720


class MediaReader(Reader):
    """Uses the reply's own usage, else the quantities that the request fixes."""

    def __init__(self, fixed: dict[str, int] | None, *, is_exact: bool = True) -> None:
        super().__init__()
        self._fixed, self._is_exact = fixed, is_exact

    def usage(self) -> Usage | None:
        seconds = reported(self.reply, "usage", "seconds") or reported(self.reply, "duration")
        if self._fixed is None:
            return read_usage(self.reply)
        if seconds and "audio_minute" in self._fixed:
            return Usage([Part({"audio_minute": seconds})])
        return Usage([Part(self._fixed)], is_exact=self._is_exact)


class _Media(Endpoint):
    model: Model

    def has_rate(self, unit: str) -> bool:
        return unit in self.model.rates()

    def one_pass(self, **counts: int) -> list[Pass]:
        return [Pass(self.model, extra=counts, regional=self.site.vendor.regional)]

    def ceiling_only(self) -> list[Pass]:
        self.need_ceiling(self.site.route, is_tool=False)
        return []


class Images(_Media):
    routes = ("images/generations", "images/edits", "images/variations")

    def passes(self) -> list[Pass]:
        body, count = self.body, self._count()
        if self.has_rate("image"):
            return self.one_pass(image=count)
        tokens = self.model.max_output or self._standard_tokens()
        if not tokens or body.get("output_format") in ("gif", "svg") or body.get("previous_request_id"):
            return self.ceiling_only()
        references = len(uploads(self.files)) + len(entries(body, "images")) + bool(section(body, "mask"))
        return self.one_pass(
            input=len(str(body.get("prompt")).encode()) * count,
            input_image=references * _REFERENCE_IMAGE_TOKENS * count,
            output_image=(tokens + _IMAGE_PLANNING_TOKENS) * count,
        )

    def _count(self) -> int:
        return whole_number(self.body, "n", 1)

    def _standard_tokens(self) -> int | None:
        is_standard = (
            self.model.family.startswith("gpt-image-1")
            and (self.body.get("size") or "auto") in _STANDARD_SIZES
        )
        return _IMAGE_TOKENS.get(str(self.body.get("quality") or "auto")) if is_standard else None

    def reader(self) -> Reader:
        return MediaReader({"image": self._count()}) if self.has_rate("image") else ImageReader(None)


class ImageReader(MediaReader):
    def usage(self) -> Usage | None:
        usage = super().usage()
        if usage and not self.reply["usage"].get("output_tokens_details"):
            counts = usage.parts[0].counts
            counts["output_image"] = counts.pop("output")
        if usage and (author := section(self.reply, "svg_usage")):
            counts = {unit: reported(author, f"{unit}_tokens") for unit in ("input", "output")}
            usage.parts.append(Part(counts, word(author, "model")))
        return usage


class Speech(_Media):
    routes = ("audio/speech",)

    def _characters(self) -> dict[str, int] | None:
        return {"characters": len(str(self.body.get("input")))} if self.has_rate("characters") else None

    def passes(self) -> list[Pass]:
        """Nothing bounds how long a model that is priced by the token speaks."""
        return self.one_pass(**counts) if (counts := self._characters()) else self.ceiling_only()

    def reader(self) -> Reader:
        if self.body.get("stream_format") == "sse" and not self._characters():
            return MediaReader(None)
        reader = MediaReader(counts) if (counts := self._characters()) else CeilingReader()
        reader.is_in_status = True  # so audio plays as it arrives
        return reader


class Transcription(_Media):
    routes = ("audio/transcriptions", "audio/translations")
    bound_is_slow = True

    _seconds = 0

    def passes(self) -> list[Pass]:
        self._seconds = sum(_duration(file) for _, file in uploads(self.files))
        if not self._seconds:
            return self.ceiling_only()
        if self.has_rate("audio_minute"):
            return self.one_pass(audio_minute=self._seconds)
        if any(field.startswith("chunking_strategy") for field in self.body):  # any number of runs
            return self.ceiling_only()
        runs = math.ceil(self._seconds / _SECONDS_PER_RUN)
        window = min(self.model.context_window, 16_000)
        return self.one_pass(input_audio=window * runs, output=_TRANSCRIPT_TOKENS * runs)

    def reader(self) -> Reader:
        return MediaReader(
            {"audio_minute": self._seconds} if self.has_rate("audio_minute") else None, is_exact=False
        )


def _duration(file: object) -> int:
    """Seconds, rounded up: from the file's own header, else the most that its size allows."""
    from tinytag import TinyTag, TinyTagException

    audio = open_upload(file)
    if not audio.seekable():
        return 0
    seconds = audio.seek(0, io.SEEK_END) / _SLOWEST_AUDIO
    audio.seek(0)
    with contextlib.suppress(TinyTagException):
        seconds = min(seconds, TinyTag.get(file_obj=audio, tags=False).duration or seconds)  # type: ignore[arg-type]
    audio.seek(0)
    return math.ceil(seconds * 1.01) + 1


class VideoReader(Reader):
    def usage(self) -> Usage | None:
        if self.reply.get("status") != "completed":
            return None
        return Usage([Part(_video_seconds(self.reply))], word(self.reply, "model"))

    def is_void(self) -> bool:
        return self.reply.get("status") == "failed"

    def is_pending(self) -> bool:
        return self.reply.get("status") in ("queued", "in_progress")

    def lookup(self) -> str | None:
        return f"videos/{reference}" if (reference := word(self.reply, "id")) else None


class Video(_Media):
    routes = ("videos",)
    results = {"videos/*": VideoReader}
    job_seconds = 6 * 3600
    default_model = "sora-2"

    def passes(self) -> list[Pass]:
        return self.one_pass(**_video_seconds(self.body))

    def reader(self) -> Reader:
        return VideoReader()


def _video_seconds(video: Json) -> dict[str, int]:
    sides = str(video.get("size") or "720x1280").split("x")
    is_small = all(side.isdecimal() for side in sides) and math.prod(map(int, sides)) <= _LARGE_VIDEO
    return {"video_second" if is_small else "large_video_second": whole_number(video, "seconds", 4)}
