"""TLS files, checked, and changed while a server runs."""

import logging
import ssl
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from clsched.errors import InvalidArgument

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 0.25


class _Certificates:
    """A certificate that clients would refuse never replaces one that they accept."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None = None) -> None:
        self.files = [cert, key, *([client_ca] if client_ca else [])]
        self._checks_clients = bool(client_ca)
        self._latest: list[bytes] = []
        self.load()

    def load(self) -> None:
        """Reads the files, or raises and changes nothing."""
        contents = [file.read_bytes() for file in self.files]
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:  # gRPC would report bad files only as a failure to bind.
            context.load_cert_chain(self.files[0], self.files[1], password="")
            if self._checks_clients:
                context.load_verify_locations(self.files[2])
        except ssl.SSLError as error:
            needs = "The TLS files must be PEM, and the key unencrypted and the certificate's own"
            raise InvalidArgument(f"cannot use {' and '.join(map(str, self.files))}. {needs}: {error}") from None
        if flaw := self._flaw(contents[0]):
            if self._latest and not self._flaw(self._latest[0]):
                raise InvalidArgument(flaw)
            log.warning(flaw)  # There is no better one to keep, and some clients may take this one.
        self._latest, self._context = contents, context

    def _flaw(self, cert: bytes) -> str | None:
        """Why clients would now fail their handshakes, of which a server hears nothing."""
        try:
            return self._objection(x509.load_pem_x509_certificate(cert))
        except (ValueError, UnsupportedAlgorithm) as error:
            return f"the certificate is not well formed: {error}"

    def _objection(self, leaf: x509.Certificate) -> str | None:
        now, start, end = datetime.now(UTC), leaf.not_valid_before_utc, leaf.not_valid_after_utc
        if now < start:
            return f"the certificate is not valid before {start:%Y-%m-%d %H:%M:%S} UTC"
        return f"the certificate expired on {end:%Y-%m-%d}" if end < now else None


class HttpsCertificates(_Certificates):
    def context(self) -> ssl.SSLContext:
        """It gives each new connection to the latest context.

        Loading new files into one context will not do, since that keeps a certificate for each kind of key.
        """
        certificates = self

        class Latest(ssl.SSLContext):
            def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
                return certificates._context.wrap_bio(*arguments, **options)

        return Latest(ssl.PROTOCOL_TLS_SERVER)


class GrpcCertificates(_Certificates):
    """gRPC asks for news at each handshake, so connections that are open outlast a change."""

    def credentials(self) -> grpc.ServerCredentials:
        """They are for one listener, since each must hear of a change for itself.

        Given a configuration, gRPC (1.86) frees the old one even if another thread is starting a handshake with it, and
        crashes. So it is given one only after a change, and only after a pause. It holds the listener's lock while it
        asks, so during the pause no further handshake starts, and those that have started get past the danger.
        """
        given = self._latest

        def news() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            if given == self._latest:
                return None
            time.sleep(_SETTLING_SECONDS)
            return _configuration(*(given := self._latest))

        first = _configuration(*given)
        return grpc.dynamic_ssl_server_credentials(first, news, self._checks_clients)  # type: ignore[arg-type]

    def _objection(self, leaf: x509.Certificate) -> str | None:
        key = leaf.public_key()
        is_rsa = leaf.public_key_algorithm_oid == x509.PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5
        if is_rsa or (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in ("secp256r1", "secp384r1")):
            return super()._objection(leaf)
        return "gRPC's clients need a certificate whose key is RSA, or ECDSA on P-256 or P-384"


def _configuration(cert: bytes, key: bytes, client_ca: bytes | None = None) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)
