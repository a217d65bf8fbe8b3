"""Diagnosis from tracebacks. Most of them are printed by Python, pytest or rich for a small set of real packages."""

import io
import json
import random
import runpy
import subprocess
import sys
import textwrap
import traceback

import pytest
from rich.console import Console

from dlc_matrix.analysis import logs
from dlc_matrix.analysis.diagnosis import diagnose
from dlc_matrix.analysis.rules import load_rules
from dlc_matrix.results.model import MissingName, NameKind

RULES = load_rules()
SITE = "/opt/env/lib/python3.11/site-packages"
HEADER = "Traceback (most recent call last):"

PACKAGES = {
    "engine_lib/__init__.py": """
        def check(size):
            '''Raises, for example:

            Traceback (most recent call last):
              File "x.py", line 1, in <module>
            ImportError: cannot import name 'quoted' from 'torch'
            '''
            if size < 0:
                raise ValueError("the size is negative")
    """,
    "trainer_lib/__init__.py": """
        import engine_lib

        def fit():
            from engine_lib import Optimizer

        def resize():
            engine_lib.check(-1)

        def wrapped():
            try:
                fit()
            except ImportError as error:
                raise RuntimeError("could not start") from error

        def reworded():
            try:
                fit()
            except ImportError:
                raise RuntimeError("could not start")

        def fall_back():
            try:
                import absent_accelerator
            except ImportError:
                resize()

        def clean_up():
            try:
                fit()
            finally:
                {}["handle"]

        def in_group():
            try:
                fit()
            except ImportError as error:
                failure = error
            raise ExceptionGroup("2 tasks failed", [failure, TimeoutError("cancelled")])
    """,
}
OPTIMIZER = MissingName(NameKind.NAME, "Optimizer", "engine-lib", "engine_lib.Optimizer")


def explain(log):
    return diagnose(log.splitlines(), RULES)


def make_traceback(exception, *frames):
    """Each frame is a path, a function and a line of source code."""
    lines = [f'  File "{path}", line 7, in {function}\n    {source}' for path, function, source in frames]
    return "\n".join([HEADER, *lines, exception])


@pytest.fixture
def project(pytester):
    site = pytester.path / "env/site-packages"
    for name, source in PACKAGES.items():
        (site / name).parent.mkdir(parents=True)
        (site / name).write_text(textwrap.dedent(source))
    pytester.syspathinsert(site)
    return pytester


def print_failure(project, function, style="python"):
    """Call a function of trainer_lib from line 3 of train.py, and return the failure in that style."""
    script = project.makepyfile(train=f"import trainer_lib\ndef test_it():\n    trainer_lib.{function}()")
    if style.startswith("--"):
        return "\n".join(project.runpytest_inprocess("train.py", *style.split(), "-p", "no:cacheprovider").outlines)
    try:
        runpy.run_path(str(script))["test_it"]()
    except Exception:
        if style == "python":
            return traceback.format_exc()
        width, _, windows = style.removeprefix("rich-").partition("-")
        console = Console(file=io.StringIO(), width=int(width), force_terminal=True, legacy_windows=bool(windows))
        console.print_exception(width=None, show_locals=function == "fit")
        return console.file.getvalue()
    raise AssertionError("it did not fail")


STYLES = ["python", "--tb=long", "--tb=auto --showlocals", "--tb=short -l", "--tb=native", "rich-200", "rich-61"]


@pytest.mark.parametrize("style", [*STYLES, "rich-80-windows"])
@pytest.mark.parametrize("function", ["fit", "wrapped", "reworded", "clean_up"])
def test_the_root_exception_and_the_missing_name_are_found_in_every_style(project, function, style):
    found = explain(print_failure(project, function, style))
    assert (found.kind, found.exception, found.raised_in) == ("removed-import", "ImportError", "trainer-lib")
    assert found.missing == OPTIMIZER
    assert found.cause == "The installed engine_lib has no Optimizer, which trainer-lib uses."
    assert found.location.endswith("train.py:3")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("function", ["resize", "fall_back"])
def test_any_other_exception_gets_its_package_and_the_caller(project, function, style):
    found = explain(print_failure(project, function, style))
    assert (found.kind, found.confidence, found.missing) == ("exception", "likely", None)
    assert (found.raised_in, found.called_from) == ("engine-lib", "trainer-lib")
    assert found.cause == "ValueError was raised in engine-lib, called from trainer-lib: the size is negative."


@pytest.mark.parametrize("style", ["python", "--tb=long"])
def test_the_first_member_of_an_exception_group_is_the_root(project, style):
    found = explain(print_failure(project, "in_group", style))
    assert (found.exception, found.missing) == ("ImportError", OPTIMIZER)
    assert found.location.endswith("train.py:3")


@pytest.mark.parametrize("style", ["--tb=line", "--tb=no"])
def test_the_name_is_found_without_a_traceback(project, style, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    assert explain(print_failure(project, "fit", style)).missing == OPTIMIZER


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank1]: ",
        " 3: ",
        "2025-01-02T03:04:05.1234567Z #12 0.5 ",
        "(Worker pid=34) ERROR 06-05 16:30:{n:02} [core.py:{n}] ",
        "Jan 02 03:04:{n:02} box python[77]: ",
        "app_1  | ",
        "17:31:{n:02}---",
        "      ",
    ],
)
def test_a_prefix_changes_nothing(project, prefix):
    log = print_failure(project, "wrapped")
    assert explain("\n".join(prefix.format(n=n) + line for n, line in enumerate(log.splitlines()))) == explain(log)


@pytest.mark.parametrize(
    "mangle",
    [
        lambda log: "\n".join(line.strip() for line in log.splitlines()),
        lambda log: log.replace("\n", "\n\n"),
        lambda log: log.replace("\n", " "),
        lambda log: json.dumps({"level": "error", "exc_info": log}),
    ],
    ids=["unindented", "double-spaced", "on-one-line", "json"],
)
def test_a_traceback_survives_being_pasted_or_logged(project, mangle):
    found = explain(mangle(print_failure(project, "fit")))
    assert (found.missing, found.raised_in) == (OPTIMIZER, "trainer-lib")


def test_interleaved_ranks_are_separated_and_the_launcher_is_not_the_cause(project):
    peer = make_traceback("RuntimeError: Connection closed by peer", (f"{SITE}/torch/c10d.py", "barrier", "wait()"))
    launcher = make_traceback("errors.ChildFailedError:", (f"{SITE}/torch/distributed/run.py", "run", "launch()"))
    assert "another process failed" in explain(launcher).cause
    failure = print_failure(project, "resize")
    for seed in range(10):
        ranks = [[f"[rank{n}]: {line}" for line in log.splitlines()] for n, log in enumerate([peer, failure, peer])]
        order = [rank for rank in ranks for _ in rank]
        random.Random(seed).shuffle(order)
        assert explain("\n".join([*(rank.pop(0) for rank in order), launcher])).cause == explain(failure).cause


def test_a_traceback_from_a_worker_is_the_cause_of_the_exception_that_quotes_it():
    loader = (f"{SITE}/torch/_utils.py", "reraise", "raise exception")
    outer = make_traceback("OSError: Caught OSError in DataLoader worker process 0.", ("train.py", "f", "g()"), loader)
    inner = make_traceback("OSError: image file is truncated", (f"{SITE}/PIL/ImageFile.py", "load", "raise OSError"))
    found = explain(f"{outer}\nOriginal {inner}")
    assert (found.raised_in, found.location) == ("pillow", "train.py:7")


def test_a_subprocess_that_failed_an_assertion_is_diagnosed(project):
    project.makepyfile(
        """
        import subprocess, sys
        def test_script():
            done = subprocess.run([sys.executable, "-c", "from json import absent"], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        """
    )
    found = diagnose(project.runpytest_inprocess("-p", "no:cacheprovider").outlines, RULES)
    assert found.missing == MissingName(NameKind.NAME, "absent", "python", "json.absent")


def test_a_crash_names_the_package_that_was_running(project):
    (project.path / "env/site-packages/native_lib.py").write_text("import ctypes\nctypes.string_at(0)")
    code = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); import native_lib"
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    found = explain(subprocess.run(command, cwd="env/site-packages", capture_output=True, text=True).stderr)
    assert (found.kind, found.raised_in) == ("segfault", "native-lib")


IPYTHON_8 = f"""\
---------------------------------------------------------------------------
TypeError                                 Traceback (most recent call last)
Cell In[2], [line 2](vscode-notebook-cell:?execution_count=2&line=2)
      1 model = load()
----> 2 trainer = Trainer(model, tokenizer=tokenizer)

File {SITE}/transformers/utils/deprecation.py:172, in deprecate.<locals>.wrapped_func(*args, **kwargs)
    171     raise ValueError(message)
--> 172 return func(*args, **kwargs)

TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'
"""
IPYTHON_7 = f"""\
TypeError                                 Traceback (most recent call last)
<ipython-input-2-d6c0799a7110> in <cell line: 2>()
      1 model = load()
----> 2 trainer = Trainer(model, tokenizer=tokenizer)

1 frames
{SITE}/transformers/utils/deprecation.py in wrapped_func(*args, **kwargs)
--> 172 return func(*args, **kwargs)

TypeError: __init__() got an unexpected keyword argument 'tokenizer'
"""


@pytest.mark.parametrize(
    ("log", "location"), [(IPYTHON_8, "Cell In[2]:2"), (IPYTHON_7, "<ipython-input-2-d6c0799a7110>:2")]
)
def test_a_notebook_traceback_is_read(log, location):
    found = explain(log)
    assert (found.missing.path, found.location) == ("transformers.Trainer(tokenizer=)", location)


OWN = ("train.py", "main", "run()")
IN_PEFT = (f"{SITE}/peft/model.py", "load", "run()")
# Each entry has the innermost frame, the exception, and then the kind, the package and the path that are expected.
MISSING_NAMES = f"""
train.py  main  run()
ImportError: cannot import name 'AdamW' from 'transformers'
removed-import transformers transformers.AdamW

train.py  main  from PIL import a
ImportError: cannot import name 'a'
removed-import pillow PIL.a

train.py  main  run()
ImportError: cannot import name 'a' from 'mine' (/code/mine.py)
exception None mine.a

train.py  main  run()
ImportError: cannot import name 'a' from 'cv2' (unknown location)
broken-install opencv-python cv2.a

train.py  main  run()
ModuleNotFoundError: No module named 'sklearn.externals.six'
removed-import scikit-learn sklearn.externals.six

{SITE}/peft/model.py  load  run()
ModuleNotFoundError: No module named 'google.protobuf'
missing-module protobuf google.protobuf

{SITE}/peft/model.py  load  run()
ModuleNotFoundError: No module named 'imp'
removed-import python imp

{SITE}/peft/model.py  load  run()
AttributeError: module 'collections' has no attribute 'Mapping'
changed-attribute python collections.Mapping

train.py  main  run()
AttributeError: `np.NaN` was removed in the NumPy 2.0 release.
numpy2-abi numpy numpy.NaN

train.py  main  run()
AttributeError: 'DataFrame' object has no attribute 'append'
changed-attribute pandas pandas.DataFrame.append

train.py  main  run()
AttributeError: 'Mine' object has no attribute 'x'
exception None Mine.x

train.py  main  x = np.linalg.svd(a, k=1)
TypeError: svd() got an unexpected keyword argument 'k'
changed-argument numpy numpy.linalg.svd(k=)

{SITE}/peft/model.py  load  run()
TypeError: hf_hub_download() got an unexpected keyword argument 'k'
changed-argument huggingface-hub huggingface_hub.hf_hub_download(k=)

{SITE}/lightning/argparse.py  wrapper  fn(**kwargs)
TypeError: Trainer.__init__() got an unexpected keyword argument 'k'
changed-argument lightning lightning.Trainer(k=)

src/trainer.py  build  Trainer(k=1)
TypeError: Trainer.__init__() got an unexpected keyword argument 'k'
exception None Trainer(k=)

{SITE}/torch/nn/modules/module.py  _call_impl  forward_call(**kwargs)
TypeError: forward() got an unexpected keyword argument 'k'
exception None forward(k=)

{SITE}/peft/model.py  load  run()
ImportError: Loading this model requires `safetensors>=0.4`
unmet-requirement safetensors None

{SITE}/peft/model.py  load  run()
ImportError: Please run `pip install -U einops`.
missing-module einops None
"""


@pytest.mark.parametrize("entry", MISSING_NAMES.strip().split("\n\n"), ids=lambda entry: entry.splitlines()[-1])
def test_a_missing_name_is_tied_to_its_package(entry):
    frame, exception, expected = entry.splitlines()
    found = explain(make_traceback(exception, OWN, frame.split("  ")))
    assert f"{found.kind} {found.missing.package} {found.missing.path}" == expected


@pytest.mark.parametrize(
    ("exception", "kind"),
    [
        ("AttributeError: 'NoneType' object has no attribute 'shape'", "exception"),
        ("ValueError: this layer requires size > 1", "exception"),
        ("AttributeError: partially initialized module 'a' has no attribute 'b'", "circular-import"),
        ("TypeError: 'type' object is not subscriptable", "wrong-python"),
    ],
)
def test_an_error_that_only_resembles_a_missing_name_has_none(exception, kind):
    found = explain(make_traceback(exception, OWN, IN_PEFT))
    assert (found.kind, found.missing) == (kind, None)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            make_traceback(
                "ModuleNotFoundError: No module named 'a.b'", (f"{SITE}/torch/s.py", "f", "unpickler.load()")
            ),
            "The installed a has no module a.b, which a pickled file refers to.",
        ),
        (
            make_traceback("RuntimeError: sizes differ", ("train.py", "main", "y = F.linear(x, w)")),
            "RuntimeError was raised in the project's own code, in a call to torch: sizes differ.",
        ),
        (
            "Exception importing the adapter: it is locked\n" + make_traceback("", OWN, IN_PEFT),
            "An error was raised in peft: it is locked.",
        ),
        ("- **Exception Message:** No module named 'a'", "The module a is not installed."),
    ],
)
def test_the_cause_uses_what_surrounds_the_message(log, cause):
    assert explain(log).cause == cause


def test_a_missing_program_is_named():
    with pytest.raises(FileNotFoundError) as raised:
        subprocess.run(["absent-program"])
    found = explain("".join(traceback.format_exception(raised.value)))
    assert found.kind == "missing-program"
    assert "absent-program" in found.cause


def test_an_answer_is_only_likely_if_the_log_has_another_failure():
    first, last = (make_traceback(f"ModuleNotFoundError: No module named '{name}'", OWN) for name in "ab")
    assert explain(last).confidence == "certain"
    found = explain(f"{first}\nstarting\n{last}")
    assert (found.missing.name, found.confidence) == ("b", "likely")


def test_a_rule_gets_the_packages_but_does_not_match_a_handled_exception():
    assert explain(make_traceback("RuntimeError: CUDA out of memory.", OWN, IN_PEFT)).raised_in == "peft"
    handled = make_traceback("ImportError: cannot import name 'old' from 'accelerate'", IN_PEFT)
    link = "\n\nDuring handling of the above exception, another exception occurred:\n\n"
    assert explain(handled + link + make_traceback("OSError: no such model", OWN, IN_PEFT)).exception == "OSError"


@pytest.mark.parametrize("options", ["-s", "-s -q", "-rA"])
def test_a_passing_run_that_prints_tracebacks_gets_no_diagnosis(project, options):
    project.makepyfile(
        """
        import traceback, trainer_lib
        def fail():
            raise RuntimeError("CUDA out of memory.")
        def test_recovers():
            for function in (trainer_lib.wrapped, fail):
                try:
                    function()
                except RuntimeError:
                    print(traceback.format_exc())
        """
    )
    result = project.runpytest_inprocess(*options.split(), "-p", "no:cacheprovider")
    assert HEADER in result.stdout.str()
    assert diagnose(result.outlines, RULES) is None


@pytest.mark.parametrize(
    "log",
    [
        "Exception ignored in: <function A.__del__>\n"
        + make_traceback("TypeError: 'NoneType' is not callable", IN_PEFT),
        "\n".join(f"W0102 03:04:05 a.py:9] {line}" for line in make_traceback("KeyError: 1", IN_PEFT).splitlines()),
        make_traceback("KeyboardInterrupt", OWN, IN_PEFT),
        make_traceback("AssertionError: not close", OWN, (f"{SITE}/torch/testing/_comparison.py", "f", "raise e")),
        "INFO: using the slow path: AttributeError: 'Mine' object has no attribute 'fast'",
        "Mean Absolute Error: 0.25 with torch",
    ],
)
def test_what_did_not_stop_the_program_or_is_a_plain_assertion_gets_no_diagnosis(log):
    assert explain(log) is None


def test_chunk_boundaries_change_nothing(project, monkeypatch):
    printed = [print_failure(project, "wrapped", style) for style in ("python", "--tb=long", "rich-61")]
    whole = list(map(explain, printed))
    monkeypatch.setattr(logs, "_CHUNK_CHARACTERS", 1)
    assert list(map(explain, printed)) == whole


def test_a_damaged_log_never_raises(project):
    lines = [IPYTHON_8, *(print_failure(project, name, style) for name in ("wrapped", "in_group") for style in STYLES)]
    lines = "\n".join(lines).splitlines()
    generator = random.Random(0)
    for _ in range(200):
        start = generator.randrange(len(lines))
        kept = [line for line in lines[start : start + 80] if generator.random() < 0.8]
        damaged = [line[: generator.randrange(200)] if generator.random() < 0.2 else line for line in kept]
        found = diagnose(damaged, RULES)
        assert found is None or (found.cause.isprintable() and found.evidence)


@pytest.mark.parametrize(
    ("importer", "blame", "confidence"),
    [("src/mylib/__init__.py", "test", "certain"), ("tests/test_a.py", "versions", "likely")],
)
def test_a_missing_submodule_is_not_certainly_a_matter_of_versions(importer, blame, confidence):
    log = f"""{HEADER}
  File "/dlc-matrix/code/{importer}", line 1, in <module>
    import mylib.encoding
ModuleNotFoundError: No module named 'mylib.encoding'"""
    found = diagnose(log.splitlines(), RULES)
    assert (found.blame, found.confidence) == (blame, confidence)
