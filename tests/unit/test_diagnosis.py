"""Diagnosis rules: what each one matches, what must not match, and rules that users write."""

import json
import re
import time
import tracemalloc
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest

from dlc_matrix.analysis import logs
from dlc_matrix.analysis.diagnosis import diagnose, diagnose_reason
from dlc_matrix.analysis.rules import BUILTIN_RULES, Pattern, Rules, load_rules
from dlc_matrix.errors import UsageError

DOCS = Path(__file__).parents[2] / "docs"
REPORTS = Path(__file__).parents[3] / "shared/reference/failures.jsonl"
RULES = load_rules()
SITE = "/opt/conda/lib/python3.10/site-packages"
OOM = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
GREEN, RED = "===== 3 passed, 1 warning in 0.12s =====", "===== 1 failed, 2 passed in 0.12s ====="
NUMPY_NOTICE = "A module that was compiled using NumPy 1.x cannot be run in\nAttributeError: _ARRAY_API not found"
OLD_DRIVER = "cuda.py:9: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found 11040)"

# Each sample starts with its kind. An indented line continues the log above it.
SAMPLE_TEXT = rf"""
nccl-shm  box:7:7 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-x1 to 9637892 bytes
shm-bus-error  RuntimeError: unable to write to file </torch_51_7_0>: No space left on device (28)
disk-full  OSError: [Errno 28] No space left on device
missing-file  FileNotFoundError: [Errno 2] No such file or directory: 'tests/../../testdata/errors.yml'
missing-module  ERROR: Missing required plugins: pytest-cov
build-isolation  a 1 did not build: ModuleNotFoundError: No module named 'torch'; its build imports torch, so add that
pytest-usage  __main__.py: error: unrecognized arguments: --kk
nvidia-require-cuda  nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0
nvidia-require-cuda  nvidia-container-cli: requirement error: unsatisfied condition: brand = tesla
nvml-version-mismatch  Failed to initialize NVML: Driver/library version mismatch
nvml-library-missing  pynvml.NVMLError_LibraryNotFound: NVML Shared Library Not Found
no-nvidia-runtime  docker: Error response from daemon: unknown or invalid runtime name: nvidia.
cdi-spec-missing  CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=0
nvml-cgroup-reload  Failed to initialize NVML: Unknown Error
driver-compat-803  RuntimeError: cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
driver-compat-803  a.py:1: UserWarning: Error 803: system has unsupported display driver / cuda driver combination
driver-too-old  CUDA error: the provided PTX was compiled with an unsupported toolchain.
driver-too-old  {OLD_DRIVER}
no-kernel-image  torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device
no-kernel-image  NVIDIA B200 with CUDA capability sm_100 is not compatible with the current PyTorch installation.
registry-rate-limit  toomanyrequests: Rate exceeded
ecr-auth  Head "https://1.dkr.ecr.eu-west-1.amazonaws.com/v2/a/manifests/2": no basic auth credentials
ecr-auth  ERROR: failed to solve: unexpected status code [manifests 2.1-gpu]: 403 Forbidden
image-name-unqualified  pull access denied for pytorch-training, repository does not exist or may require 'docker login'
image-name-unqualified  Error: short-name "nvidia/cuda:12.1.0-base" did not resolve to an alias
base-tag-missing  ERROR: failed to solve: nvidia/cuda:11.2-base: docker.io/nvidia/cuda:11.2-base: not found
apt-gpg-key  E: The repository 'https://example.org/cuda InRelease' is no longer signed.
orphan-container  Error: the container name "ci" is already in use by 3f2a
sdk-requests-mismatch  docker.errors.DockerException: request() got an unexpected keyword argument 'chunked'
sdk-read-timeout  ReadTimeout: UnixHTTPConnectionPool(host='localhost', port=None): Read timed out.
gpu-request-ignored  exec: "nvidia-smi": executable file not found in $PATH: unknown.
gpu-request-ignored  WARNING: The NVIDIA Driver was not detected.
smi-field-unknown  Field "mig.mode.current" is not a valid field to query.
unmapped-uid  KeyError: 'getpwuid(): uid not found: 1001'
deepspeed-cuda-home  FileNotFoundError: [Errno 2] No such file or directory: '/usr/local/cuda/bin/nvcc'
deepspeed-cuda-mismatch  The detected CUDA version (12.4) mismatches the version that was used to compile
deepspeed-ninja  RuntimeError: Unable to JIT load the cpu_adam op due to ninja not being installed.
tokenizers-rust  ERROR: Failed building wheel for tokenizers
deepspeed-libaio  aio.h:9:10: fatal error: libaio.h: No such file or directory
nvcc-unsupported-arch  nvcc fatal   : Unsupported gpu architecture 'compute_120'
torch-extension-abi  ImportError: {SITE}/flash.so: undefined symbol: _ZN3c104cuda9SetDeviceEi
torch-extension-abi  Cannot load the node: operator torchvision::nms does not exist
numpy2-abi  RuntimeError: Numpy is not available
numpy2-abi  A module that was compiled using NumPy 1.x cannot be run in
protobuf-drift  TypeError: Descriptors cannot be created directly.
protobuf-drift  ImportError: cannot import name 'builder' from 'google.protobuf.internal'
pydantic-drift  pydantic.errors.PydanticImportError: `BaseSettings` has been moved
hub-accelerate-drift  ImportError: cannot import name 'cached_download' from 'huggingface_hub'
hub-accelerate-drift  TypeError: Accelerator.__init__() got an unexpected keyword argument 'dispatch_batches'
transformers-torch-drift    File "{SITE}/transformers/trainer.py", line 9, in step
    NameError: name 'LRScheduler' is not defined
transformers-torch-drift  RuntimeError: Failed to import transformers.trainer because of the following error:
    No module named 'torch.distributed.tensor'
transformers-torch-drift  AttributeError: module 'torch.utils._pytree' has no attribute 'register_pytree_node'
transformers-torch-drift  ValueError: we now require users to upgrade torch to at least v2.6
transformers-torch-drift  Disabling PyTorch because PyTorch >= 2.4 is required but found 2.1.0
no-index  WARNING: Retrying (Retry(total=0, connect=None)) after connection broken
    ERROR: No matching distribution found for six
no-index  hint: An index URL could not be queried due to a lack of valid authentication credentials
no-such-wheel  ERROR: Could not find a version that satisfies the requirement torch==1.7.1 (from versions: 2.2.0)
no-such-wheel  the build stopped: No matching distribution found for six
pip-conflict  ERROR: ResolutionImpossible: for help visit the docs
cuda-oom  ResourceExhaustedError: OOM when allocating tensor with shape[8,512]
cuda-fork  RuntimeError: Cannot re-initialize CUDA in forked subprocess.
nccl-duplicate-gpu  NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1e0
port-in-use  RuntimeError: Address already in use
host-oom-kill  run.sh: line 4:    77 Killed                  python train.py
nccl-system-error  ncclSystemError: System call (e.g. socket, malloc) or external library call failed
nccl-timeout  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)
nccl-hang  box:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE
nccl-hang  [Rank 0] Heartbeat monitor timed out! Process will be terminated
stale-extension-lock    File "{SITE}/torch/utils/file_baton.py", line 42 in wait
stale-extension-lock  Using /cache/py310_cu121 as PyTorch extensions root...
empty-matrix  Error when evaluating 'strategy' for job 'cells': matrix must define at least one vector
junit-invalid-xml  xml.etree.ElementTree.ParseError: reference to invalid character number: line 1, column 9
junit-missing  ERROR: No test report files were found. Configuration error?
root-owned-files  Error: EACCES: permission denied, unlink '/runner/repo/out.xml'
extension-build-failed  RuntimeError: Error building extension 'fused_adam'
removed-import  ImportError: cannot import name 'soft_unicode' from 'markupsafe' ({SITE}/markupsafe/__init__.py)
removed-import  ModuleNotFoundError: No module named 'torch._six'
removed-import  ModuleNotFoundError: No module named 'distutils'
missing-module  ModuleNotFoundError: No module named 'evaluate'
missing-module  ModuleNotFoundError: No module named 'shapes.generated'
missing-module  /usr/bin/python3: No module named pip
removed-import  Skipping the node: cannot import name 'a' from 'b' ({SITE}/b.py)
changed-attribute  Cannot start: module 'torch' has no attribute 'compile'
weights-only  _pickle.UnpicklingError: Weights only load failed.
keras-3  Your currently installed version of Keras is Keras 3, but this is not yet supported in Transformers.
unknown-model-type  ValueError: The checkpoint has model type `qwen3` but Transformers does not recognize this
checkpoint-mismatch  Unexpected key(s) in state_dict: "bert.position_ids".
plugin-mismatch  pluggy.PluginValidationError: Plugin 'old' for hook 'pytest_collect_file'
nccl-internal-error  ncclInternalError: Internal check failed.
gpu-busy  RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable
launcher-gpu-uuid  ValueError: invalid literal for int() with base 10: 'GPU-52dc20f4'
device-side-assert  RuntimeError: CUDA error: device-side assert triggered
changed-argument  TypeError: Trainer.__init__() got an unexpected keyword argument 'tokenizer'
changed-argument  >       TrainingArguments("out", eval_strategy="no")
    E       TypeError: __init__() got an unexpected keyword argument 'eval_strategy'
changed-argument  {SITE}/peft/utils.py:9: in load
    E   TypeError: fetch() got an unexpected keyword argument 'token'
changed-attribute  AttributeError: module 'numpy' has no attribute 'float'.
changed-attribute  E   AttributeError: module 'PIL.Image' has no attribute 'ANTIALIAS'
    {SITE}/easyocr/utils.py:9: AttributeError
xdist-collection-differs  Different tests were collected between gw1 and gw3. The difference is:
gpu-not-visible  RuntimeError: No CUDA GPUs are available
segfault-after-pass  {GREEN}
    Segmentation fault (core dumped)
segfault  tests/test_a.py::test_b Fatal Python error: Segmentation fault
xdist-worker-crash  worker 'gw2' crashed while running 'tests/test_a.py::test_b'
"""
SAMPLES = [tuple(entry.replace("\n    ", "\n").split("  ", 1)) for entry in re.split(r"\n(?! )", SAMPLE_TEXT.strip())]

HARMLESS = f"""\
#7 [3/4] RUN make || echo No space left on device
#7 1.02 WARNING: Retrying (Retry(total=4)) after connection broken: Address already in use
#7 2.50  + ninja==1.13.0
ERROR: pip's dependency resolver does not currently take into account all the packages that are installed.
[2025-01-02 03:04:05,678] [WARNING] [real_accelerator.py:194] Setting accelerator to CPU.
 [WARNING]  async_io requires the dev libaio .so object and headers but these were not found.
E external/cuda_driver.cc:274] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected
cuda.py:52: UserWarning: CUDA initialization: Found no NVIDIA driver on your system.
  return torch._C._cuda_getDeviceCount() > 0
Installed CUDA version 12.4 does not match the version torch was compiled with 12.1 but since the APIs are compatible
Using /cache/py310_cu121 as PyTorch extensions root...
Loading extension module cpu_adam...
"OOMKilled": false,
tests/test_a.py::test_message[{OOM}] PASSED [ 25%]
[gw0] [ 50%] PASSED tests/test_a.py::test_message[Segmentation fault]
tests/test_a.py::test_gpu SKIPPED (No CUDA GPUs are available) [ 75%]
===== warnings summary =====
tests/test_a.py::test_message[manifest unknown]
  {SITE}/torchvision/io.py:13: UserWarning: Failed to load image Python extension:
  ImportError: image.so: undefined symbol: _ZN3c1017RegisterOperatorsD1Ev
===== short test summary info =====
SKIPPED [1] tests/test_a.py:3: could not import 'apex': ModuleNotFoundError: No module named 'apex'
XFAIL tests/test_a.py::test_big - {OOM}
0.51s call     tests/test_a.py::test_message[toomanyrequests]
"""


def explain(log, rules=RULES):
    return diagnose(log.splitlines(keepends=True), rules)


def kind_of(log, rules=RULES):
    return found.kind if (found := explain(log, rules)) else None


@pytest.mark.parametrize(("kind", "log"), SAMPLES, ids=[kind for kind, _ in SAMPLES])
def test_a_sample_is_recognised_under_any_prefix(kind, log):
    found = explain(log)
    assert found.kind == kind
    assert all(line in log for line in found.evidence)
    assert found.evidence
    for dress in ("#7 1.23 {}", "[rank1]: {}", "2025-01-02T03:04:05.1234567Z #12 0.5 \x1b[31m{}\x1b[0m\r"):
        assert explain("\n".join(map(dress.format, log.splitlines()))) == found


def test_every_built_in_rule_matches_a_sample():
    for rule in RULES.for_logs:
        own = [log for kind, log in SAMPLES if kind == rule.template.kind]
        without = replace(RULES, for_logs=tuple(other for other in RULES.for_logs if other is not rule))
        assert any(explain(log, without) != explain(log) for log in own), rule.match


def test_the_docs_list_every_kind():
    kinds = {rule.template.kind for rule in RULES.for_logs} | {known.kind for known in RULES.for_reasons.values()}
    page = (DOCS / "reference/diagnosis.md").read_text()
    assert [kind for kind in kinds if f"`{kind}`" not in page] == []


@pytest.mark.skipif(not REPORTS.exists(), reason="needs the shared failures.jsonl")
def test_public_reports_are_recognised_alone_and_after_harmless_lines():
    for report in map(json.loads, REPORTS.read_text().splitlines()):
        kind = report["kind"] if report["log"].strip() else None
        assert kind_of(report["log"]) == kind, report["log"]
        assert kind_of(HARMLESS * 5 + report["log"]) == kind, report["log"]


@pytest.mark.parametrize(
    "log",
    [
        "",
        HARMLESS,
        f"{HARMLESS}{OLD_DRIVER}\n{NUMPY_NOTICE}\n{GREEN}",
        f"{NUMPY_NOTICE}\nAssertionError: the loss went up",
        f"WARNING: The NVIDIA Driver was not detected.\nE   assert 1 == 2\n{RED}",
        "AssertionError: the loss went up\nbox:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE",
        "E   AssertionError: assert 'CUDA out of memory' in ''",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
    ],
)
def test_a_log_without_a_known_cause_gets_no_diagnosis(log):
    assert explain(log) is None


@pytest.mark.parametrize(
    "log",
    [
        "ImportError: cannot import name 'helper' from 'mine' (/code/mine.py)",
        "  File \"/code/a.py\", line 2, in f\nTypeError: g() got an unexpected keyword argument 'x'",
        f"{SITE}/torch/nn/modules/module.py:9: in call\nE   TypeError: f() got an unexpected keyword argument 'x'",
        f'  File "a.py", line 2, in f\n    if text == "x" or \\\n      {OOM}\nValueError: no',
        f'E     File "a.py", line 2, in f\nE       known = text in ("{OOM}",)\nE   ValueError: no',
    ],
)
def test_an_error_in_the_project_is_not_blamed_on_versions(log):
    found = explain(log)
    assert (found.kind, found.blame, found.confidence) == ("exception", "test", "likely")
    assert "CUDA" not in found.cause


@pytest.mark.parametrize("style", ["long", "short", "native"])
def test_only_exceptions_that_a_real_pytest_run_raised_are_diagnosed(pytester, style):
    pytester.makepyfile(
        f'''
        import pytest

        @pytest.mark.parametrize("text", ["No space left on device"])
        def test_quotes(text):
            """Guards against
        Segmentation fault
            """
            known = "{OOM}"
            assert len(text + "manifest unknown") == 0

        def test_raises():
            import absent_module
        '''
    )
    options = (f"--tb={style}", "-v", "--showlocals", "-p", "no:cacheprovider")
    quoting = pytester.runpytest_inprocess(*options, "-k", "test_quotes")
    quoting.assert_outcomes(failed=1)
    assert diagnose(quoting.outlines, RULES) is None
    found = diagnose(pytester.runpytest_inprocess(*options).outlines, RULES)
    assert (found.kind, found.cause) == ("missing-module", "The module absent_module is not installed.")


@pytest.mark.parametrize(
    ("cause", "consequence"),
    [
        ("nccl-shm", "xdist-worker-crash"),
        ("nccl-shm", "nccl-system-error"),
        ("cuda-oom", "nccl-timeout"),
        ("nvcc-unsupported-arch", "extension-build-failed"),
        ("extension-build-failed", "missing-module"),
        ("driver-too-old", "gpu-not-visible"),
        ("segfault", "xdist-worker-crash"),
    ],
)
def test_a_cause_wins_over_its_consequence_in_either_order(cause, consequence):
    last_of = dict(SAMPLES)
    assert kind_of(f"{last_of[cause]}\n{last_of[consequence]}") == cause
    assert kind_of(f"{last_of[consequence]}\n{last_of[cause]}") == cause


def test_a_warning_does_not_hide_an_error():
    assert kind_of(f"{OLD_DRIVER}\nE   ModuleNotFoundError: No module named 'a'\n{RED}") == "missing-module"


def test_a_diagnosis_does_not_depend_on_chunk_boundaries(monkeypatch):
    cases = [log for _, log in SAMPLES if "\n" in log] + [HARMLESS]
    whole = [explain(log) for log in cases]
    monkeypatch.setattr(logs, "_CHUNK_CHARACTERS", 1)
    assert [explain(log) for log in cases] == whole


def test_evidence_is_few_short_lines_that_show_the_match():
    found = explain("".join(f"{'.' * 5000}{number} {OOM}{'!' * 5000}\n" for number in range(9)))
    assert len(found.evidence) == 3
    assert all("CUDA out of memory" in line and len(line) <= 300 for line in found.evidence)


@pytest.mark.parametrize("filler", ["a", " ", "Error: out of memory ", "a.py::b[", "[rank0]:"])
def test_a_huge_line_takes_little_time(filler):
    began = time.process_time()
    found = diagnose([filler * (2**20 // len(filler)) + "\r" + OOM], RULES)
    assert found.kind == "cuda-oom"
    assert time.process_time() - began < 5


def test_memory_does_not_grow_with_the_log():
    lines = chain((f"{number:0999}\n" for number in range(12_000)), [OOM])
    tracemalloc.start()
    try:
        assert diagnose(lines, RULES).kind == "cuda-oom"
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("colou?r bad", "COLOR bad"),
        ("one|two", "two"),
        (r"a[(|\]]b(c|d)ef{0,2}\.g", "a]bde.g"),
        (r"\x41bc\101", "AbcA"),
        ("(?x) two \\s words  # (", "two words"),
        ("größe", "GRÖßE"),
        (r"\d{3}", "404"),
    ],
)
def test_the_prefilter_never_loses_a_match(source, line):
    rule = replace(RULES.for_logs[0], match=(Pattern(source),))
    assert explain(f"first\n{line}\nlast", Rules((rule,), {})).evidence == (line,)


def test_a_reason_is_diagnosed_by_its_text_then_by_its_code():
    assert diagnose_reason("gpu-unusable", "no GPU\ncould not select device driver", RULES).kind == "no-nvidia-runtime"
    found = diagnose_reason("out-of-memory", "out of memory: pytest died\nmore", RULES)
    assert (found.kind, found.blame, found.evidence) == ("host-oom-kill", "host", ("out of memory: pytest died",))
    refused = "a package index denied access; check its credentials\nNo solution found when resolving"
    assert diagnose_reason("no-index", refused, RULES).blame == "host"
    for code in ("tests-failed", "crashed", "cancelled", "passed", "skipped-without-gpu"):
        assert diagnose_reason(code, "2 tests failed", RULES) is None


def test_every_diagnosed_reason_is_a_documented_code():
    page = (DOCS / "reference/results.md").read_text()
    assert [code for code in RULES.for_reasons if f"`{code}`" not in page] == []


OWN = """format = 1

[[rule]]
kind = "shard-too-big"
blame = "test"
match = 'out of memory. Tried to allocate (?P<size>\\S+ GiB)'
cause = "A shard took {size}."
fix = 'Set `env = { SHARDS = "8" }`.'

[[reason]]
code = "timeout"
kind = "slow-mount"
blame = "host"
cause = "The data is slow."
fix = "Copy it."
"""


def test_user_rules_take_precedence_over_built_in_rules(tmp_path):
    (own := tmp_path / "matrix.rules.toml").write_text(OWN, encoding="utf-8-sig", newline="\r\n")
    rules = load_rules(own)
    found = explain(OOM, rules)
    assert (found.cause, found.fix) == ("A shard took 2.00 GiB.", 'Set `env = { SHARDS = "8" }`.')
    assert kind_of("Segmentation fault", rules) == "segfault"
    assert diagnose_reason("timeout", "too slow", rules).kind == "slow-mount"
    assert kind_of(OOM, load_rules()) == "cuda-oom"


def test_the_documented_example_loads(tmp_path):
    (own := tmp_path / "matrix.rules.toml").write_text(
        re.search(r"```toml\n(.*?)```", (DOCS / "how-to/write-a-rule.md").read_text(), re.S)[1]
    )
    assert explain("OSError: shard 7 is missing from /data", load_rules(own)).cause == "Shard 7 is not on this host."


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "", ":1: format is missing; begin the file with `format = 1`"),
        ("format = 1", "format = 2", ":1: this release reads format 1, not 2; upgrade"),
        ("[[rule]]", "[[rules]]", ':3: unknown key "rules"; did you mean "rule"?'),
        ("[[rule]]", "[rule]", ":3: rule is not a list of tables; begin each with [[rule]]"),
        ("[[rule]]", "[[rule]", ":3: not valid TOML"),
        ('kind = "shard-too-big"', "", ":3: rule 1: kind is missing"),
        ("match =", "matches =", ':3: rule "shard-too-big": unknown key "matches"; did you mean "match"?'),
        ("match =", "unless =", "match is missing"),
        ('"test"', '"tests"', 'blame cannot be "tests"; did you mean "test"?'),
        ('"test"', "3", "blame is 3, which is not text"),
        ('"test"', '"test"\nlast = "yes"', "last is 'yes'; write true or false"),
        ('"test"', '"test"\nafter = [1]', "after contains 1, which is not text"),
        ('"test"', '"test"\nafter = "\\bword"', "use single quotes"),
        ('"test"', '"test"\nafter = "\\d"', ":6: \\ is special in double quotes; put the pattern in single quotes"),
        ("GiB)", "GiB", "is not a regular expression: missing )"),
        ("GiB)", "GiB)|", "matches an empty line"),
        ("GiB)", "GiB)\\nmore", "patterns match one line at a time"),
        ("{size}", "{bytes}", "{bytes} is not captured by"),
        ('fix = "Copy it."', "", ':10: reason "timeout": fix is missing'),
    ],
)
def test_an_invalid_rules_file_is_rejected_with_the_location(tmp_path, old, new, message):
    (own := tmp_path / "matrix.rules.toml").write_text(OWN.replace(old, new))
    with pytest.raises(UsageError) as refusal:
        load_rules(own)
    assert str(refusal.value).startswith(str(own))
    assert message in str(refusal.value)


def test_a_missing_rules_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.toml: cannot read the rules: No such file"):
        load_rules(tmp_path / "absent.toml")


def test_the_builtin_rules_pass_the_checks_of_a_users_rules():
    assert len(load_rules(BUILTIN_RULES).for_logs) == 2 * len(RULES.for_logs)
