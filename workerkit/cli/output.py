"""What the commands say, free of passwords and of anything that a terminal would obey."""

import re
import sys
from urllib.parse import unquote

from workerkit.config import Settings
from workerkit.errors import WorkerkitError
from workerkit.policy import format_traceback
from workerkit.text import printable, redact

FAILED = 1
REFUSED = 2  # bad arguments, settings or app

_URL = re.compile(r"""(?<![a-z+])[a-z+]{1,20}://[^\s"']+""", re.IGNORECASE)
_CREDENTIALS = re.compile(r"://([^:]*:)?(.*)@", re.DOTALL)
# Hiding a shorter one wherever it occurs would garble ids and words, and so give it away.
_SHORTEST_HIDDEN = 6

_passwords: set[str] = set()


def hide_passwords_of(settings: Settings) -> None:
    """From now on they are hidden outside URLs too, such as in a handler's exception."""
    secrets = [settings.password, settings.sentinel_password]
    found = [secret.get_secret_value() for secret in secrets if secret]
    for url in settings.url:
        if redact(url) != url and (credentials := _CREDENTIALS.search(url)):
            found += [credentials[2], unquote(credentials[2])]
    _passwords.update(password for password in found if len(password) >= _SHORTEST_HIDDEN)


def without_passwords(text: str) -> str:
    if "://" in text:
        text = _URL.sub(lambda url: redact(url[0]), text)
    for password in sorted(_passwords, key=len, reverse=True):
        text = text.replace(password, "***")
    return text


def safe(text: str, *, keep: str = "") -> str:
    return printable(without_passwords(text), keep=keep)


def say(text: str = "") -> None:
    """A command's result."""
    print(safe(text, keep="\n"))


def note(text: str) -> None:
    """Anything else, which stays out of a pipe."""
    print(safe(text, keep="\n\t"), file=sys.stderr, flush=True)


def explain(error: BaseException) -> str:
    """workerkit's own errors are sentences. Only other code's come with a traceback."""
    return str(error) if isinstance(error, WorkerkitError) else format_traceback(error).rstrip()


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"
