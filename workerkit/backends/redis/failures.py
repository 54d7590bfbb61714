"""Turns what Redis and the network report into workerkit's errors."""

import re
import ssl

from workerkit.backends.redis.url import Address
from workerkit.errors import BrokerError, ErrorKind
from workerkit.text import printable, shorten

_CODES = {
    ErrorKind.CREDENTIALS: "NOAUTH WRONGPASS",
    ErrorKind.NOT_ENTITLED: "NOPERM",
    ErrorKind.NOT_FOUND: "NOGROUP",
    ErrorKind.UNSUPPORTED: "FORMAT WRONGTYPE CROSSSLOT",
    ErrorKind.REFUSED: "OOM MISCONF NOREPLICAS NOSCRIPT",
    ErrorKind.CONNECTION: "READONLY LOADING MASTERDOWN BUSY UNBLOCKED CLUSTERDOWN "
    "MOVED ASK TRYAGAIN",
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
# Redis 6.2 wraps an error in a script in its own words, and every version does so for ACLs.
_SCRIPT_WRAPPING = re.compile(
    r"^ERR Error running script.*@user_script: ?\d+: -?| script: \w{40}.*"
)
_DENIED_IN_SCRIPT = re.compile(r"ACL failure in script|The user executing the script can't")
# An unknown command is echoed with its arguments, which may be a password or a body.
_ECHO = re.compile(r",? with args beginning with.*", re.DOTALL)


def refusal(reply: Exception, address: Address, subject: str | None) -> BrokerError:
    """The error for an error reply."""
    text = _SCRIPT_WRAPPING.sub("", _ECHO.sub("", str(reply)))
    code = "NOPERM" if _DENIED_IN_SCRIPT.search(text) else text.partition(" ")[0]
    kind = _KINDS.get(code, ErrorKind.REFUSED)
    if "max number of clients" in text:
        kind = ErrorKind.CONNECTION
    what = f"queue {subject!r}" if subject else "the connection"
    if kind is ErrorKind.CREDENTIALS:
        what, text = "the user name or password", code
    return BrokerError(
        f"Redis at {address} refused {what}: {printable(shorten(text, 300))}",
        kind,
        code=code if code in _KINDS else "ERR",
        subject=subject,
    )


def link_failure(cause: BaseException | str, address: Address) -> BrokerError:
    """The error for a connection that could not be made, or ended."""
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return BrokerError(f"TLS with Redis at {address} failed: {cause}", ErrorKind.TLS)
    reason = str(cause) or type(cause).__name__
    return BrokerError(f"no connection to Redis at {address}: {reason}", ErrorKind.CONNECTION)
