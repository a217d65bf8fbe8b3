"""Parses git URLs as they are written in requirements, such as git+https://host/owner/name@main."""

import re
from dataclasses import dataclass

_GIT_URL = re.compile(
    r"git\+(?P<repository>(?:https?|ssh|git|file)://(?P<host>[\w.:@%\[\]-]*)/[\w./~%+-]+)"
    r"(?:@(?P<revision>\w[\w./+-]*))?(?:#(?P<fragment>[\w./=&,\[\]-]+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class GitSource:
    repository: str
    revision: str | None = None
    subdirectory: str | None = None

    @classmethod
    def parse(cls, text: str) -> "GitSource":
        found = _GIT_URL.fullmatch(text)
        if re.match(r"git\+(https?://[^/]*|\w+://[^/:]*:[^/]*)@", text):
            fix = "use git's credential helper or ~/.netrc"
            raise ValueError(f"a login in a git address would be written to the lock; {fix}")
        subdirectory = found and re.search(r"(?:^|&)subdirectory=([^&]+)", found["fragment"] or "")
        if not found or (subdirectory and ".." in subdirectory[1]):
            raise ValueError(f'"{text}" is not a git address such as "git+https://host/owner/name@main"')
        return cls(found["repository"], found["revision"], subdirectory[1].strip("/") if subdirectory else None)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"git+{self.repository}{revision}" + (f"#subdirectory={self.subdirectory}" if self.subdirectory else "")
