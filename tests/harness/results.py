"""When two greedy replies count as the same."""

from harness.chat import Json, Reply

# Quantised kernels round their inputs, so a change of batch shape moves the small model's logprobs by hundredths.
NOISE = 0.15


def alternatives(entry: Json) -> dict[bytes, float]:
    return {bytes(other["bytes"]): other["logprob"] for other in [*entry["top_logprobs"], entry]}


def gap(one: Json, other: Json) -> float:
    """The least that the two distributions can differ by, going by the tokens that they list."""
    first, second = alternatives(one), alternatives(other)
    gaps = [abs(first[token] - second[token]) for token in first.keys() & second.keys()]
    for listed, missing in (first, second), (second, first):
        # A token that is not listed is at best as likely as the last one that is.
        gaps += [listed[token] - min(missing.values()) for token in listed.keys() - missing.keys()]
    return max(gaps)


def difference(one: Reply, other: Reply, noise: float = NOISE) -> str | None:
    """What tells the replies apart: their prompts' lengths, their text, or their logprobs beyond `noise`."""
    if not (one.logprobs and other.logprobs):
        raise ValueError("replies are compared by their logprobs, and one has none")
    if one.usage["prompt_tokens"] != other.usage["prompt_tokens"]:
        return f"the prompts have {one.usage['prompt_tokens']} and {other.usage['prompt_tokens']} tokens"
    for place, (first, second) in enumerate(zip(one.logprobs, other.logprobs, strict=False)):
        if (apart := gap(first, second)) > noise:
            return f"logprobs are {apart:.4f} apart at token {place}: {alternatives(first)}, {alternatives(second)}"
        if first["bytes"] != second["bytes"]:
            # After a near tie the texts may part, and nothing further can be compared.
            if abs(first["logprob"] - alternatives(first).get(bytes(second["bytes"]), float("-inf"))) <= noise:
                return None
            return f"token {place} is {first['token']!r} in one and {second['token']!r} in the other, with no tie"
    if (one.text, one.finish_reason, len(one.logprobs)) != (other.text, other.finish_reason, len(other.logprobs)):
        return f"{one.text!r} ({one.finish_reason}) is not {other.text!r} ({other.finish_reason})"
    return None


def same_result(one: Reply, other: Reply, noise: float = NOISE) -> bool:
    """Equal prompt lengths and text, and logprobs within rounding noise. Text may part only at a near tie.

    Raises with the first difference, so `same_result(a, b)` and `assert same_result(a, b)` both check.
    """
    if found := difference(one, other, noise):
        raise AssertionError(found)
    return True


def differs(one: Reply, other: Reply, noise: float = NOISE) -> bool:
    """For controls: whether `same_result` would fail."""
    return difference(one, other, noise) is not None
