"""A self-signed TLS identity for servers on loopback."""

import ipaddress
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Certificate:
    """The files of a self-signed certificate and its key. Clients trust `cert_file` itself as their CA."""

    cert_file: Path
    key_file: Path

    @classmethod
    def in_folder(cls, folder: Path) -> "Certificate":
        return cls(folder / "tls.crt", folder / "tls.key")

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.cert_file, self.key_file)
        return context

    def client_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.cert_file)


def new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def key_pem(key: rsa.RSAPrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def create_certificate(folder: Path, *other_addresses: str, days: int = 365) -> Certificate:
    key = new_key()
    addresses = [x509.IPAddress(ipaddress.ip_address(address)) for address in (LOOPBACK, *other_addresses)]
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "poolkeeper-sandbox")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(addresses), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    files = Certificate.in_folder(folder)
    files.cert_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    files.key_file.touch(mode=0o600)
    files.key_file.write_bytes(key_pem(key))
    return files
