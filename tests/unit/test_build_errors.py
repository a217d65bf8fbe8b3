"""The one-line summary of a failed build."""

import textwrap

import pytest

from dlc_matrix.host.build_errors import describe_failure, summarize_build_failure


def from_uv(output):
    heading = (
        "error: Failed to build `codec==1.0`\n  cause: The build backend returned an error\n"
        "  cause: Call to `setuptools.build_meta.build_wheel` failed (exit status: 1)\n\n         [stderr]\n"
    )
    return heading + textwrap.indent(output, " " * 9) + "\n\nhint: Build failures usually indicate a problem\n"


def from_pip(output):
    heading = "  error: subprocess-exited-with-error\n\n  \u2570\u2500> [9 lines of output]\n"
    ending = "\n      [end of output]\n\n  note: This is not pip's fault.\n  ERROR: Failed building wheel for codec\n"
    return heading + textwrap.indent(output, " " * 6) + ending


def raising(exception):
    return f'Traceback (most recent call last):\n  File "setup.py", line 3, in <module>\n    main()\n{exception}'


FAILURES = {
    "header": (
        "src/a/io.c:9:10: fatal error: portaudio.h: No such file or directory\nerror: command 'gcc' failed with code 1",
        'io.c:9:10: fatal error: portaudio.h: No such file or directory; try apt = ["portaudio19-dev"]',
    ),
    "unknown header": (
        "io.c:1:1: fatal error: own.h: No such file or directory",
        "io.c:1:1: fatal error: own.h: No such file or directory; if a system package provides own.h, add it to apt",
    ),
    "library": (
        "/usr/bin/ld: cannot find -laio\ncollect2: error: ld returned 1 exit status",
        'ld: cannot find -laio; try apt = ["libaio-dev"]',
    ),
    "program": (
        raising("FileNotFoundError: [Errno 2] No such file or directory: 'cmake'"),
        "FileNotFoundError: [Errno 2] No such file or directory: 'cmake'; try apt = [\"cmake\"]",
    ),
    "program in a shell": (
        "/bin/sh: 1: krb5-config: not found\n" + raising("CalledProcessError: it returned non-zero exit status 127."),
        '/bin/sh: 1: krb5-config: not found; try apt = ["libkrb5-dev"]',
    ),
    "CMake": (
        "CMake Error at CMakeLists.txt:4 (message):\n  This platform is not supported",
        "CMake Error: This platform is not supported",
    ),
    "CUDA": (
        raising("OSError: CUDA_HOME environment variable is not set."),
        'OSError: CUDA_HOME environment variable is not set; try toolkit = "devel"',
    ),
    "undeclared import": (
        raising("ModuleNotFoundError: No module named 'torch'"),
        "ModuleNotFoundError: No module named 'torch'; its build imports torch, so add that to the matrix and set "
        "build-isolation = false for the package",
    ),
    "a failed probe is not the cause": (
        "sh: 1: git: not found\n" + raising("TypeError: unexpected keyword argument 'dry_run'"),
        "TypeError: unexpected keyword argument 'dry_run'",
    ),
    "explanation": (
        "This name is deprecated,\nuse codec2.\n\nRead more at\nhttps://example.invalid/codec",
        "This name is deprecated, use codec2.",
    ),
}


@pytest.mark.parametrize(("installer", "name"), [(from_uv, "codec 1.0"), (from_pip, "codec")])
@pytest.mark.parametrize(("output", "expected"), FAILURES.values(), ids=FAILURES)
def test_the_summary_has_the_package_its_error_and_the_fix(installer, name, output, expected):
    assert summarize_build_failure(installer(output), on_host=False) == f"{name} did not build: {expected}"


def test_outside_a_container_the_fix_applies_to_the_host():
    summary = summarize_build_failure(from_uv("Error: pg_config executable not found."), on_host=True)
    assert summary.endswith('; install libpq-dev on this machine (for Docker, apt = ["libpq-dev"])')


def test_a_build_requirement_that_fails_is_the_one_named():
    output = "error: Failed to build `outer==2.0`\n" + from_uv("error: no luck").replace(
        "error: Failed", "cause: Failed"
    )
    assert summarize_build_failure(output, on_host=False) == "codec 1.0 did not build: error: no luck"


def test_other_errors_are_not_reported_as_build_failures():
    assert summarize_build_failure("error: Failed to download `six==1.16.0`", on_host=False) is None
    assert describe_failure("bash: line 1: swig: command not found", on_host=False).endswith('try apt = ["swig"]')
