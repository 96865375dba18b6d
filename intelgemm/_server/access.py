"""Who may use the server: by which names it is reached, from which web pages, and with which keys."""

import hashlib
import ipaddress
import secrets
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers

from intelgemm._server.errors import HttpError

ANY = "*"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host.removeprefix("::ffff:"))
    return address.is_loopback if address else host == "localhost"


def _without_port(host: str) -> str:
    if host.startswith("["):  # an IPv6 address
        return host[1:].partition("]")[0].lower()
    return host.partition(":")[0].lower()


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # further names of this server
    origins: tuple[str, ...] = ()
    is_local: bool = True  # it listens on the loopback address alone

    def _is_own_host(self, host: str) -> bool:
        """A web page can point a name of its own at this machine. It cannot do that with an address."""
        name = _without_port(host)
        if is_loopback(name) or ANY in self.hosts or name in map(_without_port, self.hosts):
            return True
        return not self.is_local and (_address(name) is not None or name == socket.gethostname().lower())

    def require_own_site(self, headers: Headers) -> None:
        host = headers.get("host", "localhost")
        origin = headers.get("origin")
        if not self._is_own_host(host):
            raise HttpError(403, f"the Host {host!r:.80} is not this server's; --allow-host allows it")
        allowed = (None, f"http://{host}", f"https://{host}", *self.origins)
        if origin not in allowed and ANY not in self.origins:
            raise HttpError(403, f"the Origin {origin!r:.80} is another site; --allow-origin allows it")

    def identity(self, headers: Headers) -> bytes:
        """Stands for the client's key, which must be right if the server has any."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token] if token and (scheme.lower() == "bearer" or not self.keys) else []
        given += headers.getlist("x-api-key")
        keys = [each.encode("latin-1") for each in given]
        if self.keys:
            keys = [key for key in keys for own in self.keys if secrets.compare_digest(key, own.encode())][:1]
            if not keys:
                raise HttpError(401, "the API key is missing or wrong", code="invalid_api_key")
        return hashlib.sha256(b"\n".join(keys)).digest()
