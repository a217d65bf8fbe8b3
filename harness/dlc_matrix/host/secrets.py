"""Keeps the caller's secrets out of what a cell prints."""

import contextlib
import netrc
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from dlc_matrix.host.network import Network

MASK = "****"
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CRED", re.I)
_SHORTEST, _SHORTEST_IF_NOT_NAMED_SO = 4, 8


def secrets_of(passed: Iterable[str], network: Network) -> set[str]:
    """A short value such as "1" or "true" is left alone: masking it would ruin the log."""
    variables = {name: os.environ[name] for name in passed if name not in network.proxies}
    found = {v for n, v in variables.items() if _SECRET_NAME.search(n) or len(v) >= _SHORTEST_IF_NOT_NAMED_SO}
    addresses = " ".join([*network.installer_variables().values(), *network.named.values(), network.conda_forge])
    for login in re.findall(r"(?<=://)[^/\s]+(?=@)", addresses):
        password = login.partition(":")[2] or login  # a token may stand alone
        found |= {password, unquote(password)}
    with contextlib.suppress(OSError, netrc.NetrcParseError, UnicodeError):
        found |= {entry[2] or "" for entry in netrc.netrc(network.netrc).hosts.values()} if network.netrc else set()
    # A traceback indents each line of a key, and repr escapes some characters.
    found |= {line for value in found for line in value.splitlines() if len(line) >= _SHORTEST_IF_NOT_NAMED_SO}
    # pytest shortens a long value to its start, or to its two ends around one "...".
    for value in [value for name, value in variables.items() if _SECRET_NAME.search(name)]:
        found |= {form for n in range(6, min(len(value), 60)) for form in (f"{value[:n]}..", f".{value[-n:]}")}
    return {form for value in found if len(value) >= _SHORTEST for form in (value, repr(value)[1:-1])}


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted(map(os.fsencode, secrets), key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)) or b"(?!)")
        self._held = b""

    def text(self, text: str) -> str:
        if not self._secrets:
            return text
        return self._pattern.sub(MASK.encode(), text.encode(errors="backslashreplace")).decode(errors="replace")

    def stream(self, data: bytes) -> bytes:
        """An end that may be the start of a secret is held back until the next call, or `rest`."""
        if not self._secrets:
            return data
        data = self._held + data
        starts = range(max(0, len(data) - len(self._secrets[0]) + 1), len(data))
        cut = next((n for n in starts if any(secret.startswith(data[n:]) for secret in self._secrets)), len(data))
        cut = next((found.start() for found in self._pattern.finditer(data) if found.start() < cut < found.end()), cut)
        self._held = data[cut:]
        return self._pattern.sub(MASK.encode(), data[:cut])

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK.encode(), held)
