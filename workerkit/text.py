"""Makes other people's text safe to show, and finds the name that they meant."""

import difflib
import re
from collections.abc import Iterable

# Controls, line and paragraph separators, direction overrides and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Greedy up to the last "@", because people paste passwords without escaping them.
_PASSWORD = re.compile(r"^([^:]*:).*@", re.DOTALL)
# redis-cli takes "redis://secret@host" for a password, so people write it.
_LONE_CREDENTIAL = re.compile(r"^[^:]+@")
_PASSWORD_PARAMETER = re.compile(r"([?&]\w*password=)[^&]*", re.IGNORECASE)


def printable(text: str, *, keep: str = "") -> str:
    """Spell out the characters that a terminal or log reader would obey, but those in `keep`."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a long text; both ends of an error tend to matter."""
    if len(text) <= limit:
        return text
    half = max(0, limit - 3) // 2
    return f"{text[:half]}...{text[len(text) - half :]}"[:limit]


def redact(url: str) -> str:
    """The URL without its password."""
    scheme, slashes, rest = url.partition("://")
    if not slashes:
        scheme, rest = "", url
    rest = _PASSWORD_PARAMETER.sub(r"\1***", rest)
    if not rest.startswith("/"):
        rest = _PASSWORD.sub(r"\1***@", rest)
    if scheme.lower().startswith("redis"):
        rest = _LONE_CREDENTIAL.sub("***@", rest)
    return scheme + slashes + rest


def suggest(name: str, known: Iterable[str], *, cutoff: float = 0.5) -> str:
    """The end of an error message: the nearest known name, else nothing."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
