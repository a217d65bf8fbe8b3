"""Evaluates environment markers for a cell, which always runs CPython on Linux."""

from typing import NamedTuple

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName


class Interpreter(NamedTuple):
    python: str  # A version such as "3.12" or "3.12.4".
    platform: str  # "x86_64" or "aarch64"

    @property
    def series(self) -> str:
        return ".".join(self.python.split(".")[:2])

    @property
    def full_version(self) -> str:
        """A version without a patch number means its newest patch release."""
        return self.python if self.python.count(".") > 1 else f"{self.python}.99"

    def matches(self, marker: Marker | str | None, **more: str | frozenset[str]) -> bool:
        if not marker:
            return True
        environment: dict[str, str | frozenset[str]] = {
            "implementation_name": "cpython",
            "implementation_version": self.full_version,
            "os_name": "posix",
            "platform_machine": self.platform,
            "platform_python_implementation": "CPython",
            "platform_release": "0",
            "platform_system": "Linux",
            "platform_version": "",
            "python_full_version": self.full_version,
            "python_version": self.series,
            "sys_platform": "linux",
        }
        try:
            return Marker(str(marker)).evaluate(environment | more)
        except (UndefinedComparison, UndefinedEnvironmentName):
            return False
