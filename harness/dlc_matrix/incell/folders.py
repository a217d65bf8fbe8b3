"""The cell's folders, for a run by hand: there they are mounted from the host."""

import glob
import os
import re
import shutil
from typing import List
from xml.etree import ElementTree

from .protocol import (
    JobSpec,
    events_path,
)
from .secret_forms import MASK, forms_of_variable

_JUNIT_NUMBERS = ("tests", "errors", "failures", "skipped", "time", "timestamp", "line")


def copy_source(job: JobSpec) -> None:
    """Tests get a copy, so they may write to it and the host's files stay as they are."""
    ignored = {os.path.join(job.source, path) for path in job.ignored_paths}

    def left_out(folder: str, names: List[str]) -> List[str]:
        paths = {name: os.path.join(folder, name) for name in names}
        return [name for name, path in paths.items() if path in ignored or _is_special(path)]

    copy = job.workspace + ".copy"
    shutil.copytree(job.source, copy, symlinks=True, ignore=left_out)
    for path in job.copied_paths:
        source, destination = os.path.join(job.source, path), os.path.join(copy, path)
        if os.path.lexists(source) and not os.path.lexists(destination):
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            if os.path.isdir(source):
                shutil.copytree(source, destination, symlinks=True)
            else:
                shutil.copy2(source, destination, follow_symlinks=False)
    # The workspace may already exist and hold mounts, which copytree refuses before Python 3.8.
    _move_into(copy, job.workspace)


def forget_last_run(job: JobSpec) -> None:
    for name in [events_path(job), *_reports(job)]:
        if os.path.exists(name):
            os.remove(name)


def mask_results(job: JobSpec) -> None:
    """Takes the values of `pass-env` out of the reports, which no harness reads on their way out."""
    # The events may hold secrets too, and nothing reads them. The empty file marks the folder as the harness's.
    open(events_path(job), "w").close()
    passed = {name: os.environ.get(name, "") for name in job.secret_variables}
    forms = {form: name for name, value in passed.items() for form in forms_of_variable(name, value)}
    if not forms:
        return
    pattern = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))))

    def mask(text: str) -> str:
        return pattern.sub(lambda found: MASK + forms[found.group()], text)

    for path in _reports(job):
        try:
            report = ElementTree.parse(path)
        except ElementTree.ParseError:
            os.remove(path)
            print("dlc-matrix: removed {}, which is not valid XML and may hold secrets".format(os.path.basename(path)))
            continue
        for element in report.iter():
            element.text = element.text and mask(element.text)
            is_metric = element.get("name", "").startswith("metric:")
            numbers = (*_JUNIT_NUMBERS, "value") if is_metric else _JUNIT_NUMBERS
            element.attrib = {key: text if key in numbers else mask(text) for key, text in element.attrib.items()}
        report.write(path, encoding="utf-8", xml_declaration=True)


def _reports(job: JobSpec) -> List[str]:
    return glob.glob(os.path.join(glob.escape(job.results), "junit*.xml"))


def hand_back_results(job: JobSpec) -> None:
    """Or the caller would be left with files that only root can delete."""
    owner = os.stat(job.results)
    for folder, folders, files in os.walk(job.results):
        for name in folders + files:
            os.lchown(os.path.join(folder, name), owner.st_uid, owner.st_gid)


def _is_special(path: str) -> bool:
    return not (os.path.islink(path) or os.path.isfile(path) or os.path.isdir(path))


def _move_into(source: str, destination: str) -> None:
    if not os.path.lexists(destination):
        shutil.move(source, destination)
    elif os.path.isdir(source) and not os.path.ismount(destination):
        for name in os.listdir(source):
            _move_into(os.path.join(source, name), os.path.join(destination, name))
