"""The server's options. This module imports nothing from the `serve` extra."""

import ipaddress
from dataclasses import dataclass, field

from fastsess.errors import InputError

API_KEY_VARIABLE = "FASTSESS_API_KEY"
MIN_API_KEY_LENGTH = 16


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 2**20
    max_sessions: int = 256  # per request; also the query items of /similar
    max_clicks: int = 1000  # per session
    max_k: int = 1000
    max_queue_length: int = 1024  # sessions that wait in one worker


@dataclass(frozen=True)
class ServerConfig:
    """Raises `InputError` if the server would be reachable from other hosts without a key or `allow_no_auth`."""

    host: str = "127.0.0.1"
    port: int = 8000
    worker_count: int = 1
    api_key: str | None = field(default=None, repr=False)
    allow_no_auth: bool = False
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.api_key is not None and not (
            len(self.api_key) >= MIN_API_KEY_LENGTH and all("!" <= character <= "~" for character in self.api_key)
        ):
            raise InputError(
                f"{API_KEY_VARIABLE} must be at least {MIN_API_KEY_LENGTH} ASCII characters, with no space"
            )
        if not (self.address.is_loopback or self.api_key or self.allow_no_auth):
            raise InputError(
                f"--host {self.host} is not a loopback address: set {API_KEY_VARIABLE}, or pass --no-auth to serve "
                "without authentication"
            )

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        try:
            return ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            raise InputError(f"--host must be an IP address or localhost, not {self.host!r}") from None
