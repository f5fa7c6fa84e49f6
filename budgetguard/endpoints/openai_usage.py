"""OpenAI's usage object, which all its APIs and their imitators share under two sets of names."""

from budgetguard.endpoints.base import Json, reported, word
from budgetguard.pricing import STANDARD, Part, Usage


def read_usage(reply: Json, *, needs_output: bool = True) -> Usage | None:
    usage = reply.get("usage")
    if not isinstance(usage, dict):
        return None
    read, written = (
        ("prompt_tokens", "completion_tokens")
        if "prompt_tokens" in usage
        else ("input_tokens", "output_tokens")
    )
    prompt, total = reported(usage, read), reported(usage, "total_tokens")
    # Some gateways leave reasoning out of the output count, but not out of the total.
    output = max(reported(usage, written), total - prompt)
    if not prompt or (needs_output and usage.get(written) is None and not total):
        return None  # all zeros is a provider that did not count, not a free answer

    counts: dict[str, int] = {}
    if inside := usage.get(f"{read}_details") or usage.get("input_token_details"):
        long_writes = reported(inside, "cache_write_tokens_details", "ttl_12h_tokens")
        counts = {
            "input_audio": reported(inside, "audio_tokens"),
            "input_image": reported(inside, "image_tokens"),
            "cache_write_12h": long_writes,
            "cache_write": max(reported(inside, "cache_write_tokens") - long_writes, 0),
            "cache_read": reported(inside, "cached_tokens"),
        }
    if "prompt_cache_hit_tokens" in usage:  # DeepSeek
        counts["cache_read"] = reported(usage, "prompt_cache_hit_tokens")
    for unit, count in counts.items():  # the kinds can overlap; the dearer ones come first
        counts[unit] = min(count, prompt)
        prompt -= counts[unit]
    counts["input"] = prompt
    if inside := usage.get(f"{written}_details"):
        for unit, field in (("output_audio", "audio_tokens"), ("output_image", "image_tokens")):
            counts[unit] = min(reported(inside, field), output)
            output -= counts[unit]
    counts["output"] = output
    return Usage([Part(counts)], word(reply, "model"), tier_of(reply) or STANDARD)


def tier_of(reply: Json) -> str | None:
    tier = word(reply, "service_tier")
    return None if tier == "auto" else tier
