"""Mutual TLS for Dask, with a per-run key. Dask also loads this module as a worker's preload script."""

import datetime
import ssl
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Security

_CLOCK_SKEW = datetime.timedelta(days=1)
_CERTIFICATE_LIFETIME = datetime.timedelta(days=365)
_SCRATCH_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def _clear_error_queue() -> None:
    """Empty this thread's OpenSSL error queue.

    A handshake begins with ERR_clear_error(), which Python does not expose. This one stops at once for lack of input.
    """
    with suppress(ssl.SSLWantReadError):
        _SCRATCH_CONTEXT.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True).do_handshake()


class _IsolatedSocket(ssl.SSLSocket):
    """Does not inherit the errors of other sockets.

    SSL_get_error(3) needs an empty error queue before each read and write, and CPython does not clear it
    (python/cpython#148594). One connection's EPIPE is otherwise raised by the next connection that would block.
    """

    def read(self, *args: Any, **kwargs: Any) -> Any:
        _clear_error_queue()
        return super().read(*args, **kwargs)

    def send(self, *args: Any, **kwargs: Any) -> int:
        _clear_error_queue()
        return super().send(*args, **kwargs)


def _isolate_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    if context := arguments["ssl_context"]:
        context.sslsocket_class = _IsolatedSocket
    return arguments


class IsolatedSecurity(Security):  # type: ignore[misc]
    """Dask's TLS settings, with isolated sockets. The other sockets of the process are not affected."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _isolate_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _isolate_sockets(super().get_listen_args(role))


@dataclass(frozen=True, repr=False)
class Credentials:
    """A private key and its self-signed certificate, as PEM. Each side of a connection must present them."""

    key: str
    certificate: str

    def build_security(self) -> IsolatedSecurity:
        roles = ("client", "scheduler", "worker")
        return IsolatedSecurity(
            require_encryption=True,
            tls_ca_file=self.certificate,
            **{f"tls_{role}_key": self.key for role in roles},
            **{f"tls_{role}_cert": self.certificate for role in roles},
        )


def create_credentials() -> Credentials:
    """Generate an elliptic-curve key, and a certificate that tolerates _CLOCK_SKEW.

    `Security.temporary` is slow, because it generates RSA primes, and a node whose clock is behind rejects its
    certificate.
    """
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "emsim")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _CERTIFICATE_LIFETIME)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Credentials(key_bytes.decode(), certificate.public_bytes(pem).decode())


def dask_setup(server: Any) -> None:
    """The preload hook of a queue job's nanny and workers, which build their own SSL contexts."""
    ssl.SSLContext.sslsocket_class = _IsolatedSocket
