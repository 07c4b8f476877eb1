"""Opens the server's port, with TLS if there is a certificate."""

import logging
import socket
import ssl

from tapster.native.errors import StartupError
from tapster.proxy.config import Config
from tapster.proxy.http.callers import is_loopback
from tapster.proxy.http.phone import listen

log = logging.getLogger(__name__)

# The Fetch standard's bad ports above 1023. Node's fetch refuses them too.
_BLOCKED_PORTS = {
    1719, 1720, 1723, 2049, 3659, 4045, 4190, 5060, 5061, 6000, 6566, *range(6665, 6670), 6679,
    6697, 10080,
}  # fmt: skip
_SPARE_PORTS = 10


def _listen(config: Config, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    address = socket.getaddrinfo(config.host, port, family, socket.SOCK_STREAM)[0][4]
    if not (is_loopback(str(address[0])) or config.keys or config.no_api_key):
        raise StartupError(
            f"Other machines can reach {config.host}, so set --api-key, or pass --no-api-key "
            "to let anyone on the network in."
        )
    return listen(address, family)


def open_port(config: Config, *, may_move: bool) -> socket.socket:
    """With `may_move`, it takes one of the next ports if another server has its own."""
    errors = []
    for port in range(config.port, min(2**16, config.port + 1 + may_move * _SPARE_PORTS)):
        try:
            listener = _listen(config, port)
        except (OSError, UnicodeError) as error:
            errors.append(error)
            continue
        if errors:
            log.warning(
                "Another program, such as KoboldCpp, has port %d. Tapster uses %d in its place, so "
                "give your frontend the address that Status shows.",
                *(config.port, port),
            )
        if port in _BLOCKED_PORTS:
            log.warning(
                "Browsers refuse port %d, so the chat page will not open. Choose another --port.",
                port,
            )
        return listener
    raise StartupError(
        f"Cannot listen on {config.host} port {config.port}: {errors[0]}. If another server has "
        "the port, stop it or choose another --port."
    )


def url_of(listener: socket.socket, config: Config) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if config.ssl_cert_file else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def tls_context(config: Config) -> ssl.SSLContext | None:
    certificate, key = config.ssl_cert_file, config.ssl_key_file
    if certificate is None:
        if key:
            raise StartupError("--ssl-key-file needs --ssl-cert-file.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password, OpenSSL would ask for one on a terminal that may not be there.
        context.load_cert_chain(certificate.expanduser(), key and key.expanduser(), password="")
    except OSError as error:
        raise StartupError(
            f"The certificate {certificate} or its key cannot be used: {error}. Both must be PEM "
            "files that belong together, and the key must have no password."
        ) from error
    return context
