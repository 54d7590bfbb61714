"""The TLS context for a broker, which always verifies the certificate and the host name."""

import ssl

from workerkit.config.models import TLSSettings
from workerkit.errors import BrokerError, ErrorKind


def tls_context(tls: TLSSettings) -> ssl.SSLContext:
    """Reads files."""
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            # Without a password, OpenSSL would ask at the terminal for an encrypted key's.
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = ", ".join(str(path) for path in (tls.ca, tls.cert, tls.key) if path)
        raise BrokerError(f"tls: cannot load {files}: {error}", ErrorKind.TLS) from None
    return context
