"""Follows the output of installers, compilers and the loader, and remembers what failed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from dlc_matrix.analysis.logs import strip_prefixes
from dlc_matrix.analysis.structure.native import diagnose_compiler_error, diagnose_loader_error
from dlc_matrix.analysis.structure.prefixes import is_below_error
from dlc_matrix.analysis.structure.resolvers import REPORT_START
from dlc_matrix.results.model import Diagnosis

_MAX_REPORT_LINES = 60
# A compiler's error this near the end of a log is taken to be what ended it.
_FINAL_LINES = 8
# A compiler's error this far from the one before it is taken to belong to another build.
_MAX_ERROR_GAP = 200

_NAME = r"([A-Za-z][\w.-]*)"
_WORKING_ON = re.compile(rf"(?:Collecting (?!git\+|https?:)|Building (?:wheel|editable) for |Obtaining \S*/){_NAME}")
_FAILED_PACKAGE = re.compile(
    rf"Failed (?:building (?:wheel|editable) for |to (?:download and )?build [`']){_NAME}"
    rf"|(?:Could not build wheels for|Running setup\.py install for(?=.*error$)) {_NAME}"
    rf"|not a problem with poetry but with {_NAME}"
)
_INSTALLER_BUILD_FAILED = re.compile(
    r"error: (?:subprocess-exited-with-error|metadata-generation-failed)|ERROR: Command errored out with exit status"
)
_BUILD_TOOL_FAILED = re.compile(
    r"ninja: build stopped|g?make(?:\[\d+\])?: \*\*\*|error: command .* failed|Error (?:building|compiling)"
    r"|returned non-zero exit status"
)
_BUILD_MESSAGE = re.compile(r"(?:error(?: in \S+ setup command)?|ERROR|CMake Error[^:]*|\S+ ERROR): (?P<message>.+)")
# What the installer says around the build's own message.
_BUILD_BOILERPLATE = re.compile(
    r"subprocess-exited|metadata-generation|failed-wheel|legacy-install|Failed (?:building|to)|Could not build"
    r"|Command errored|[Cc]ommand .* (?:failed with|returned non)|pip's dependency resolver"
)
_LOADER_ERROR = re.compile(r"cannot open shared object|undefined symbol: |' not found|not defined in file|ot loaded: ")
# Libraries log a failed attempt to load an optional library in many ways. These ways are fatal.
_FATAL_LOAD = re.compile(
    r"error while loading shared libraries|symbol lookup error|relocation error|^Could not load library|^dyld"
    r"|^(?:\S+: )?\S+\.so[\d.]*: (?:version|undefined|cannot open)"
)
# DeepSpeed tries to link these whenever it is imported, and the linker's errors are harmless.
_PROBE = re.compile(r"-laio\b|cufile")
# Most lines have none of these, and are not parsed.
_KEYWORDS = re.compile(
    r"rror|RROR|Collecting|Obtaining|Building|Failed|ould not|ot found|NotFound|annot |ndefined"
    r"|Because|conflict|stopped|\*\*\*"
    r"|olution|olving|nstall|Python|poetry|ot loaded|supported wheel|No matching|non-zero|output]|stderr]"
)


@dataclass
class ToolOutput:
    """What has gone wrong since the last successful installation."""

    resolver_report: list[str] = field(default_factory=list)
    failed_package: str | None = None  # the package that did not build
    failure_line: str | None = None  # the line in which an installer says that a build failed
    build_message: str | None = None
    build_stopped: bool = False
    compiler_error: Diagnosis | None = None
    loader_error: Diagnosis | None = None


class ToolReader:
    """Takes a log line by line."""

    def __init__(self, on_success: Callable[[], None]) -> None:
        """`on_success` is called when an installer recovers from a failed build."""
        self._on_success = on_success
        self._output = ToolOutput()
        self._working_on: str | None = None
        self._report_lines_left = 0
        self._at_build_output = False
        self._lines_since_compiler_error = 0

    def feed(self, raw: str, is_output: Callable[[], bool]) -> None:
        self._lines_since_compiler_error += 1
        if not (self._report_lines_left or self._at_build_output or _KEYWORDS.search(raw)):
            return
        text = strip_prefixes(raw).strip()
        if self._at_build_output:
            # A setup script that gives up with an explanation usually prints nothing else.
            self._output.build_message = None if text.startswith(("running ", "Traceback", "/")) else text
        self._at_build_output = text.endswith(("lines of output]", "[stderr]"))
        if text.startswith(("Successfully installed", "Installed ")) and not raw.startswith("    "):
            self._note_success()
        elif not self._read_report(text, is_output):
            self._read_build(text, is_output)
            self._read_native(text, is_output)

    def finish(self) -> ToolOutput:
        output = self._output
        failed = output.build_stopped or output.failure_line
        error = output.compiler_error
        if error and not failed and self._lines_since_compiler_error > _FINAL_LINES:
            return replace(output, compiler_error=None)
        return output

    def _note_success(self) -> None:
        if self._output.failure_line:
            self._on_success()
        self._output, self._report_lines_left = ToolOutput(), 0

    def _read_report(self, text: str, is_output: Callable[[], bool]) -> bool:
        if self._report_lines_left:
            self._report_lines_left -= 1
            self._output.resolver_report += [text] if text else []
        elif REPORT_START.match(text) and is_output():
            self._output.resolver_report, self._report_lines_left = [text], _MAX_REPORT_LINES
            return True
        return False

    def _read_build(self, text: str, is_output: Callable[[], bool]) -> None:
        output = self._output
        if working := _WORKING_ON.match(text):
            self._working_on = canonicalize_name(working[1])
        elif (failed := _FAILED_PACKAGE.search(text)) and is_output():
            # pip carries on with the other packages, so the first failure is the one whose output was kept.
            if not output.failed_package:
                output.failed_package = canonicalize_name(failed[failed.lastindex or 0].rstrip("."))
                output.failure_line = text
        elif _INSTALLER_BUILD_FAILED.match(text):
            output.failure_line = output.failure_line or text
            if re.search("metadata-generation|subprocess-exited|egg_info", text):
                output.failed_package = output.failed_package or self._working_on
        elif _BUILD_TOOL_FAILED.search(text) and is_output():
            output.build_stopped = True
        if (message := _BUILD_MESSAGE.match(text)) and not _BUILD_BOILERPLATE.search(text):
            output.build_message = message["message"]

    def _read_native(self, text: str, is_output: Callable[[], bool]) -> None:
        output = self._output
        if _LOADER_ERROR.search(text):
            fatal = _FATAL_LOAD.search(text)
            if fatal and not is_below_error(text[: fatal.start()]) and (found := diagnose_loader_error(text)):
                output.loader_error = replace(found, evidence=(text,)) if is_output() else output.loader_error
        elif not _PROBE.search(text) and (found := diagnose_compiler_error(text)) and is_output():
            # The first error of a build causes the others.
            if not output.compiler_error or self._lines_since_compiler_error > _MAX_ERROR_GAP:
                output.compiler_error = replace(found, evidence=(text,))
            self._lines_since_compiler_error = 0
