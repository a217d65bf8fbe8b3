"""Serves manual runs, in which the code and the results are mounted from the host and no harness is attached."""

import contextlib
import glob
import os
import re
import shutil
from typing import Iterator, List
from xml.etree import ElementTree

from .protocol import METRIC, JobSpec, events_path
from .secret_forms import MASK, list_variable_forms

_JUNIT_NUMBERS = ("tests", "errors", "failures", "skipped", "time", "timestamp", "line")


@contextlib.contextmanager
def running_manually(job: JobSpec) -> Iterator[None]:
    """Do before and after the block what the harness would do."""
    _delete_old_results(job)
    _copy_source(job)
    try:
        yield
    finally:
        _mask_results(job)
        _restore_ownership(job)
        for deviation in job.deviations:
            print("dlc-matrix: deviation from the matrix: " + deviation)


def _copy_source(job: JobSpec) -> None:
    """Copy the code into the workspace, so that the tests can write to it without changing the host's files."""
    ignored = {os.path.join(job.source, path) for path in job.ignored_paths}

    def select_ignored(directory: str, names: List[str]) -> List[str]:
        paths = {name: os.path.join(directory, name) for name in names}
        return [name for name, path in paths.items() if path in ignored or _is_special(path)]

    copy = job.workspace + ".copy"
    shutil.copytree(job.source, copy, symlinks=True, ignore=select_ignored)
    for path in job.copied_paths:
        source, destination = os.path.join(job.source, path), os.path.join(copy, path)
        if os.path.lexists(source) and not os.path.lexists(destination):
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            if os.path.isdir(source):
                shutil.copytree(source, destination, symlinks=True)
            else:
                shutil.copy2(source, destination, follow_symlinks=False)
    # The workspace may already exist and contain mounts, which copytree refuses before Python 3.8.
    _move_into(copy, job.workspace)


def _delete_old_results(job: JobSpec) -> None:
    for name in [events_path(job), *_find_junit_files(job)]:
        if os.path.exists(name):
            os.remove(name)


def _mask_results(job: JobSpec) -> None:
    """Mask the values of `pass-env` in the JUnit reports, because no harness is attached to do it."""
    # The events may contain secrets too, and nothing reads them. The empty file marks the directory as ours.
    open(events_path(job), "w").close()
    passed = {name: os.environ.get(name, "") for name in job.secret_variables}
    forms = {form: name for name, value in passed.items() for form in list_variable_forms(name, value)}
    if not forms:
        return
    pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))

    def mask(text: str) -> str:
        return pattern.sub(lambda found: MASK + forms[found.group()], text)

    for path in _find_junit_files(job):
        try:
            report = ElementTree.parse(path)
        except ElementTree.ParseError:
            os.remove(path)
            print(
                "dlc-matrix: removed {}, which is not valid XML and may contain secrets".format(os.path.basename(path))
            )
            continue
        for element in report.iter():
            element.text = element.text and mask(element.text)
            is_metric = element.get("name", "").startswith(METRIC)
            numbers = (*_JUNIT_NUMBERS, "value") if is_metric else _JUNIT_NUMBERS
            element.attrib = {key: text if key in numbers else mask(text) for key, text in element.attrib.items()}
        report.write(path, encoding="utf-8", xml_declaration=True)


def _find_junit_files(job: JobSpec) -> List[str]:
    return glob.glob(os.path.join(glob.escape(job.results), "junit*.xml"))


def _restore_ownership(job: JobSpec) -> None:
    """Give the results to the owner of the mounted directory. Otherwise only root could delete them."""
    owner = os.stat(job.results)
    for directory, subdirectories, files in os.walk(job.results):
        for name in subdirectories + files:
            os.lchown(os.path.join(directory, name), owner.st_uid, owner.st_gid)


def _is_special(path: str) -> bool:
    return not (os.path.islink(path) or os.path.isfile(path) or os.path.isdir(path))


def _move_into(source: str, destination: str) -> None:
    if not os.path.lexists(destination):
        shutil.move(source, destination)
    elif os.path.isdir(source) and not os.path.ismount(destination):
        for name in os.listdir(source):
            _move_into(os.path.join(source, name), os.path.join(destination, name))
