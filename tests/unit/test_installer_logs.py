"""Diagnosis from the output of installers, resolvers, compilers and the dynamic loader."""

import shutil
import subprocess
import sys

import pytest

from dlc_matrix.analysis.diagnosis import diagnose
from dlc_matrix.analysis.rules import load_rules
from dlc_matrix.analysis.structure.native import demangle

RULES = load_rules()
SITE = "/opt/env/lib/python3.11/site-packages"

PIP_BUILD = """\
Collecting first
Collecting fast_ops==1.0
  Preparing metadata (setup.py) ... error
  error: subprocess-exited-with-error

  \u00d7 python setup.py egg_info did not run successfully.
  \u2570\u2500> [6 lines of output]
{}
      [end of output]

error: metadata-generation-failed
"""
NO_TORCH = """\
      Traceback (most recent call last):
        File "/tmp/pip-build-env-x/overlay/lib/python3.11/site-packages/setuptools/build_meta.py", line 3, in run_setup
          exec(code, locals())
        File "<string>", line 8, in <module>
      ModuleNotFoundError: No module named 'torch'"""

# Each entry starts with the kind and the packages that are expected, and with a part of the cause.
LOGS = f"""
pip-conflict  urllib3 requests  requests 2.25.0 depends on urllib3<1.27
ERROR: Cannot install requests==2.25.0 and urllib3==2.0.7 because these package versions have conflicting dependencies.
The conflict is caused by:
    The user requested urllib3==2.0.7
    requests 2.25.0 depends on urllib3<1.27 and >=1.21.1
To fix this you could try to:

no-such-wheel  torch timm  It offers 2.2.0 to 2.4.1
ERROR: Could not find a version that satisfies the requirement torch==1.7.1 (from timm) (from versions: 2.2.0, 2.4.1)
ERROR: No matching distribution found for torch==1.7.1

pip-conflict  vllm python  requires Python >=3.9
ERROR: Package 'vllm' requires a different Python: 3.8.10 not in '>=3.9'

pip-conflict  urllib3 requests  requests==2.25.0 depends on urllib3>=1.21.1,<1.27
  \u00d7 No solution found when resolving dependencies:
  \u2570\u2500\u25b6 Because requests==2.25.0 depends on urllib3>=1.21.1,<1.27 and you require
      requests==2.25.0, we can conclude that you require urllib3>=1.21.1,<1.27.
      And because you require urllib3==2.0.7, we can conclude that your requirements are unsatisfiable.

no-such-wheel  absent  has no absent
error: No solution found when resolving dependencies
  cause: Because absent was not found in the package registry and you require absent, we can conclude that

pip-conflict  numpy python  requires Python >=3.10
error: No solution found when resolving dependencies
  cause: Because the requested Python version (>=3.8) does not satisfy Python>=3.10 and numpy==2.1.0 depends on
  Python>=3.10, we can conclude that numpy==2.1.0 cannot be used.

pip-conflict  urllib3 requests  depends on urllib3 (>=1.21.1,<1.27)
Because requests (2.25.0) depends on urllib3 (>=1.21.1,<1.27)
 and mine depends on urllib3 (2.0.7), requests is forbidden.
So, because mine depends on requests (2.25.0), version solving failed.

no-such-wheel  six  six (9.9)
Because mine depends on six (9.9) which doesn't match any versions, version solving failed.

pip-conflict  numpy python  conflict
error    libmamba Could not solve for environment specs
    The following packages are incompatible
    \u251c\u2500 numpy =1.19 * is installable with the potential options
    \u2502  \u2514\u2500 pypy3.6 >=7.3.3 *, which can be installed;
    \u2514\u2500 python =3.12 * is not installable because it requires
       \u2514\u2500 python_abi =3.12 *_cp312, which conflicts with any installable versions previously reported.

no-such-wheel  cudatoolkit  cudatoolkit=12.1
PackagesNotFoundError: The following packages are not available from current channels:
  - cudatoolkit=12.1

missing-library  opencv-python  libGL.so.1
Traceback (most recent call last):
  File "{SITE}/cv2/__init__.py", line 8, in <module>
ImportError: libGL.so.1: cannot open shared object file: No such file or directory

missing-library  cudnn  libcudnn_ops.so.9 from cudnn
Could not load library libcudnn_ops.so.9. Error: libcudnn_ops.so.9: cannot open shared object file

missing-symbol  torch nccl  ncclCommRegister
ImportError: {SITE}/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister

old-system-library  scipy libstdc++  GLIBCXX_3.4.29
ImportError: /lib/libstdc++.so.6: version `GLIBCXX_3.4.29' not found (required by {SITE}/scipy/_fft.so)

missing-library  torch  fbgemm.dll
OSError: [WinError 126] The specified module could not be found. Error loading "C:\\site-packages\\torch\\fbgemm.dll" or

extension-build-failed  cuda  cusparse.h
/torch/include/ATen/cuda/CUDAContext.h:6:10: fatal error: cusparse.h: No such file or directory
ninja: build stopped: subcommand failed.
RuntimeError: Error building extension 'fused_adam'
"""


def explain(log):
    return diagnose(log.splitlines(), RULES)


@pytest.mark.parametrize("entry", LOGS.strip().split("\n\n"), ids=lambda entry: entry.splitlines()[0])
@pytest.mark.parametrize("prefix", ["", "#7 1.23 "])
def test_the_packages_are_named(entry, prefix):
    expected, *lines = entry.splitlines()
    kind, packages, cause = expected.split("  ")
    found = diagnose([prefix + line for line in lines], RULES)
    assert (found.kind, " ".join(found.packages)) == (kind, packages)
    assert cause in found.cause


@pytest.mark.parametrize(
    ("output", "kind", "cause"),
    [
        (NO_TORCH, "build-isolation", "fast-ops imports torch while it builds"),
        ("      Use fast-operators instead.", "build-failed", "fast-ops did not build: Use fast-operators instead."),
        ("      a.c:1:10: fatal error: zlib.h: No such file", "missing-library", "cannot find the header zlib.h"),
    ],
)
def test_a_failed_build_names_the_package_and_the_reason(output, kind, cause):
    found = explain(PIP_BUILD.format(output))
    assert (found.kind, found.packages[0]) == (kind, "fast-ops")
    assert cause in found.cause


def test_an_unreachable_index_is_not_reported_as_a_missing_release():
    found = explain("WARNING: Retrying (Retry(total=0)) after an error\nERROR: No matching distribution found for six")
    assert (found.kind, found.missing) == ("no-index", None)
    assert "has no six" not in found.cause


@pytest.mark.parametrize(
    "log",
    [
        PIP_BUILD.format(NO_TORCH) + "Successfully installed fast_ops-0.9",
        "/usr/bin/ld: cannot find -laio: No such file or directory\ncollect2: error: ld returned 1 exit status",
        "conftest.c:1:10: fatal error: omp.h: No such file or directory\n" + "compiling\n" * 20,
        "W dso_loader.cc:64] Could not load dynamic library 'libcuda.so.1'; libcuda.so.1: cannot open shared object",
    ],
)
def test_an_error_that_the_program_survived_gets_no_diagnosis(log):
    assert explain(log) is None


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZNK3c1010TensorImpl5numelEv", "c10::TensorImpl::numel"),
        ("_ZTIN10tensorflow8OpKernelE", "tensorflow::OpKernel"),
        ("_ZSt28__throw_bad_array_new_lengthv", "std::__throw_bad_array_new_length"),
        ("_Z3foo3Bar", "foo"),
        ("iJIT_NotifyEvent", "iJIT_NotifyEvent"),
    ],
)
def test_a_symbol_is_demangled(symbol, name):
    assert demangle(symbol) == name


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_errors_of_a_real_compiler_linker_and_loader_are_read(tmp_path):
    def run(*command):
        return explain(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr)

    (tmp_path / "a.c").write_text("extern int _ZN3c103fooE; int main(void) { return _ZN3c103fooE; }")
    (tmp_path / "site-packages/ops").mkdir(parents=True)
    assert run("gcc", "-include", "absent.h", "a.c").missing.name == "absent.h"
    assert run("gcc", "a.c", "-labsent").missing.name == "libabsent.so"
    assert run("gcc", "a.c").missing.name == "c10::foo"
    assert run("gcc", "-shared", "-fPIC", "a.c", "-o", "site-packages/ops/_C.so") is None
    found = run(sys.executable, "-c", "import sys; sys.path.append('site-packages'); import ops._C")
    assert (found.kind, found.packages) == ("torch-extension-abi", ("ops", "torch"))
    assert "c10::foo" in found.cause
