"""Finds the versions that are installed in the cell, and compares them with the lock."""

import os
import platform
import site
import sys
from typing import Dict, List

from packaging.specifiers import SpecifierSet

from . import facts
from .protocol import EventWriter, Installed, JobSpec, Problem, ProblemCode


def collect_installed() -> Dict[str, str]:
    _add_user_site()
    found = facts.with_aliases(facts.find_packages())
    found["python"] = platform.python_version()
    if "torch" in found:
        found["cuda"] = facts.read_torch_cuda() or "unknown"
    return found


def _add_user_site() -> None:
    """Add the user's site-packages if `pip install --user` created it after Python started, as a new process would."""
    directory = site.getusersitepackages()
    if site.ENABLE_USER_SITE and directory not in sys.path and os.path.isdir(directory):
        indexes = [index for index, path in enumerate(sys.path) if path in site.getsitepackages()]
        sys.path.insert(min(indexes, default=len(sys.path)), directory)


def recheck_versions(job: JobSpec, events: EventWriter, after: str) -> bool:
    """Check the versions after a step that may have installed packages. Report a mismatch and return False."""
    found = collect_installed()
    events.add(Installed(versions=found))
    mismatches = "; ".join(find_mismatches(job, found))
    if mismatches:
        message = "after {}, {}; set versions in the matrix, or install into another environment".format(
            after, mismatches
        )
        print("\ndlc-matrix: " + message, flush=True)
        events.add(Problem(code=ProblemCode.WRONG_VERSION, message=message))
    return not mismatches


def find_mismatches(job: JobSpec, found: Dict[str, str]) -> List[str]:
    mismatches = []
    for name, wanted in job.expected_versions.items():
        got = found.get(name)
        if wanted is None or got is None or name == "cuda":
            same = got == wanted
        else:
            same = SpecifierSet("==" + wanted).contains(got, prereleases=True)
        if not same:
            mismatches.append("{} should be {} but is {}".format(name, wanted or "absent", got or "absent"))
    return mismatches
