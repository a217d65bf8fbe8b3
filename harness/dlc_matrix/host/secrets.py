"""Masks the user's secrets in the output of cells and builds."""

import contextlib
import netrc
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from dlc_matrix.host.network import Network
from dlc_matrix.incell.secret_forms import MASK, SECRET_NAME, list_forms, list_variable_forms

_LOOKS_LIKE_A_TOKEN = re.compile(r"[^/\s]\S{15,}")


def find_secrets(passed: Iterable[str], network: Network) -> dict[str, str]:
    """Return each text to mask, with the name of its variable, or an empty string if it comes from elsewhere."""
    addresses = " ".join([*network.installer_variables().values(), *network.named.values(), network.conda_forge])
    passwords = set()
    for login in re.findall(r"(?<=://)[^/\s]+(?=@)", addresses):
        password = login.partition(":")[2] or login  # A token can be given without a user name.
        passwords |= {password, unquote(password)}
    if network.netrc:
        with contextlib.suppress(OSError, netrc.NetrcParseError, UnicodeError):
            passwords |= {entry[2] or "" for entry in netrc.netrc(network.netrc).hosts.values()}
    found = {form: "" for password in passwords for form in list_forms(password)}
    for name in sorted(set(passed) - set(network.proxies), reverse=True):
        found |= dict.fromkeys(list_variable_forms(name, os.environ[name]), name)
    return found


def find_secret_variables() -> list[str]:
    """Return the names of the variables that look like secrets, for processes that inherit every variable."""
    return [
        name for name, value in os.environ.items() if SECRET_NAME.search(name) and _LOOKS_LIKE_A_TOKEN.fullmatch(value)
    ]


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        """If `secrets` is a mapping, its values are labels that `name` appends to the mask."""
        labels = secrets if isinstance(secrets, Mapping) else dict.fromkeys(secrets, "")
        self._labels = {os.fsencode(secret): os.fsencode(label) for secret, label in labels.items()}
        self._secrets = sorted(self._labels, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._secrets)) or b"(?!)")
        self._pending = b""

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def name(self, name: str) -> str:
        """Mask a name such as a test id, so that it stays distinct and is the same in every cell and run."""
        if not self._secrets:
            return name
        encoded = name.encode(errors="backslashreplace")
        shown, count = self._pattern.subn(lambda found: MASK.encode() + self._labels[found[0]], encoded)
        return shown.decode(errors="replace") if count else name

    def text(self, text: str) -> str:
        if not self._secrets:
            return text
        return self._pattern.sub(MASK.encode(), text.encode(errors="backslashreplace")).decode(errors="replace")

    def stream(self, data: bytes) -> bytes:
        """Mask a chunk of a stream. Bytes that could start a secret are held until the next call, or `rest`."""
        if not self._secrets:
            return data
        data = self._pending + data
        # Hold back the longest suffix that could be the start of a secret.
        starts = range(max(0, len(data) - len(self._secrets[0]) + 1), len(data))
        cut = next((n for n in starts if any(secret.startswith(data[n:]) for secret in self._secrets)), len(data))
        # Never cut through a complete secret.
        cut = next((found.start() for found in self._pattern.finditer(data) if found.start() < cut < found.end()), cut)
        self._pending = data[cut:]
        return self._pattern.sub(MASK.encode(), data[:cut])

    def rest(self) -> bytes:
        """Return the bytes that `stream` held back."""
        pending, self._pending = self._pending, b""
        return self._pattern.sub(MASK.encode(), pending)


def make_build_masker(network: Network) -> Masker:
    """Return a masker for a package's build, which sees the index logins and, on the host, every variable."""
    return Masker(find_secrets(find_secret_variables(), network))
