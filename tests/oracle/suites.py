"""Generates a small test suite, with its plugins, options and number of retries, from a seed."""

import random
from dataclasses import dataclass, field

# Each plugin's name for `-p no:`, and the share of suites that have it.
PLUGINS = {
    "xdist": 0.12,
    "pytest_cov": 0.15,
    "rerunfailures": 0.2,
    "subtests": 0.25,
    "pytest_forked": 0.12,
    "timeout": 0.15,
    "asyncio": 0.12,
    "randomly": 0.15,
    "dependency": 0.2,
    "syrupy": 0.15,
    "hypothesispytest": 0.06,
}

HEADER = (
    "import os, signal, sys, time, unittest, warnings\nimport pytest\nfrom helpers import STATE, first_try, marker\n"
)
HELPERS = """import os
STATE = set()
def marker(name): return os.path.join(os.path.dirname(os.path.abspath(__file__)), name + ".marker")
def first_try(name): return not os.path.exists(marker(name)) and not open(marker(name), "w").close()
"""

# In these templates, NAME becomes a name that is new to the suite.
HARMLESS = [
    "def test_NAME(): pass",
    "def test_NAME(): print('\\x1b[31m caf\\xe9 \\x00'); os.write(2, b'\\xff\\n')",
    "def test_NAME(capfd): print('a'); assert capfd.readouterr().out == 'a\\n'",
    "def test_NAME(tmp_path, monkeypatch): monkeypatch.chdir(tmp_path)",
    "def test_NAME(monkeypatch):\n  for name in ('os.write', 'json.dumps'): monkeypatch.setattr(name, None)",
    "def test_NAME(monkeypatch):\n  for name in list(os.environ): monkeypatch.delenv(name)",
    "def test_NAME(record_property): record_property('size', 1)",
    "def test_NAME(): warnings.warn('old', DeprecationWarning)",
    "def test_NAME(): pytest.skip('not today')",
    "def test_NAME(): pytest.xfail('known')",
    "def test_NAME(): pytest.importorskip('absent')",
    "@pytest.mark.skip\ndef test_NAME(): assert 0",
    "@pytest.mark.skipif(sys.version_info > (3,), reason='new')\ndef test_NAME(): assert 0",
    "@pytest.mark.skipif('sys.version_info < (3,)')\ndef test_NAME(): pass",
    "@pytest.mark.xfail\ndef test_NAME(): assert 0",
    "@pytest.mark.xfail\ndef test_NAME(): pass",
    "@pytest.mark.xfail(run=False)\ndef test_NAME(): os.abort()",
    "@pytest.mark.slow\ndef test_NAME(): pass",
    "@pytest.mark.parametrize('x', ['a b', 'a::b', '\\xe9/[', '', 1, 1])\ndef test_NAME(x): pass",
    "@pytest.mark.parametrize('x', [])\ndef test_NAME(x): pass",
    "class TestNAME:\n  def test_a(self): pass\n  class TestInner:\n    def test_b(self): pass",
    "class TestNAME(unittest.TestCase):\n  def test_a(self): pass\n  @unittest.skip('no')\n  def test_b(self): pass\n"
    "  @unittest.expectedFailure\n  def test_c(self): self.fail()",
    "def NAME():\n  '''\n  >>> 1 + 1\n  2\n  '''",
]
FAILING = [
    "def test_NAME(): assert 1 == 2",
    "def test_NAME(): raise OSError('\\x00 caf\\xe9\\nsecond line')",
    "def test_NAME(): pytest.fail('', pytrace=False)",
    "def test_NAME(): sys.exit(0)",
    "def test_NAME(absent): pass",
    "@pytest.mark.slow\ndef test_NAME(): assert 0",
    "@pytest.mark.xfail(strict=True)\ndef test_NAME(): pass",
    "@pytest.mark.xfail(raises=KeyError)\ndef test_NAME(): raise OSError",
    "@pytest.mark.parametrize('x', [1, 0, pytest.param(0, marks=pytest.mark.xfail)])\ndef test_NAME(x): assert x",
    "class TestNAME(unittest.TestCase):\n  def setUp(self): raise OSError\n  def test_a(self): pass",
    "class TestNAME(unittest.TestCase):\n  def tearDown(self): raise OSError\n  def test_a(self): pass",
    "class TestNAME(unittest.TestCase):\n  @unittest.expectedFailure\n  def test_a(self): pass",
    "def NAME():\n  '''\n  >>> 1 + 1\n  3\n  '''",
]
CRASHES = ["os.abort()", "os._exit(0)", "os._exit(1)", "os.kill(os.getpid(), signal.SIGKILL)"]
STOPS = ["pytest.exit('enough')", "pytest.exit('enough', returncode=0)", "raise KeyboardInterrupt"]
FLAKY = [
    "def test_NAME(): assert not first_try('NAME')",
    "@pytest.fixture\ndef NAME(): assert not first_try('NAME')\ndef test_NAME(NAME): pass",
    "@pytest.fixture(scope='module')\ndef NAME(): assert not first_try('NAME')\n"
    "def test_NAME_a(NAME): pass\ndef test_NAME_b(NAME): pass",
    "class TestNAME(unittest.TestCase):\n  def test_a(self): self.assertFalse(first_try('NAME'))",
]
AFTER_FLAKY = """def test_NAME_prepare(): STATE.add('NAME data')
def test_NAME_train(): assert not first_try('NAME'); STATE.add('NAME model')
def test_NAME_evaluate(): {'NAME data', 'NAME model'} <= STATE or pytest.skip('no model'); BODY"""
UNCOLLECTABLE = ["import absent", "def broken(:", "raise SystemExit(0)", "pytest.skip('outside a test')"]
SKIPPED_MODULES = ["pytest.importorskip('absent')", "pytest.skip('all', allow_module_level=True)"]

# By plugin. BODY becomes a statement that passes, fails or is flaky.
PLUGIN_TESTS = {
    "asyncio": ["@pytest.mark.asyncio\nasync def test_NAME(): BODY"],
    "hypothesispytest": [
        "from hypothesis import given, settings, strategies\n"
        "@settings(max_examples=2, derandomize=True, deadline=None, database=None)\n"
        "@given(strategies.booleans())\ndef test_NAME(x): STEADY"
    ],
    "pytest_cov": ["def test_NAME(): BODY; import lib; lib.NAME()"],
    "pytest_forked": [
        "@pytest.mark.forked\ndef test_NAME(): BODY",
        "@pytest.mark.forked\n@pytest.mark.xfail(reason='crashes')\ndef test_NAME(): os.abort()",
    ],
    "rerunfailures": ["@pytest.mark.flaky(reruns=1)\ndef test_NAME(): BODY"],
    "subtests": [
        "def test_NAME(subtests):\n  with subtests.test(n=0): pass\n  with subtests.test(n=1): BODY",
        "def test_NAME(subtests):\n  with subtests.test(): pytest.skip('part')\n  BODY",
        "def test_NAME(subtests):\n  with subtests.test(): BODY\n  pytest.skip('the rest')",
        "class TestNAME(unittest.TestCase):\n  def test_a(self):\n    with self.subTest(n=1): BODY",
    ],
    "syrupy": [
        "def test_NAME(snapshot): assert snapshot == 1; BODY",
        "def test_NAME(snapshot): BODY; assert snapshot == 1",
        "def test_NAME(snapshot): assert snapshot == 1",
    ],
    "timeout": [
        "@pytest.mark.timeout(300)\ndef test_NAME(): BODY",
        "@pytest.mark.timeout(300, method='thread')\ndef test_NAME(): BODY",
    ],
}
FAILING_PLUGIN_TESTS = {
    "pytest_forked": ["@pytest.mark.forked\ndef test_NAME(): os.abort()"],
    "syrupy": ["def test_NAME(snapshot): assert snapshot == 2"],
    "timeout": [
        "@pytest.mark.timeout(0.1, func_only=True)\ndef test_NAME(): time.sleep(300)",
        "@pytest.mark.timeout(0.1, method='thread', func_only=True)\ndef test_NAME(): time.sleep(300)",
    ],
}

LEAKED = "def leaked(config): return not hasattr(config, 'workerinput') and os.path.exists(marker('leak'))\n"
SESSION_CHECKS = [
    "def pytest_sessionfinish(session):\n  if leaked(session.config): session.exitstatus = session.exitstatus or 1",
    "def pytest_sessionfinish(session, exitstatus):\n  "
    "if not exitstatus and leaked(session.config): session.exitstatus = 9",
    "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(session):\n"
    "  yield\n  session.testsfailed += leaked(session.config)",
    "def pytest_unconfigure(config): assert not leaked(config)",
]
CONFTESTS = [
    "os.environ.clear()",
    "def pytest_collection_modifyitems(items): items.reverse()",
    "@pytest.hookimpl(hookwrapper=True)\ndef pytest_collection_modifyitems(items):\n"
    "  yield\n  items[:] = [item for item in items if not item.name.endswith('1')]",
    "def pytest_runtest_setup(item):\n  if item.get_closest_marker('slow'): pytest.skip('slow')",
    "@pytest.fixture(autouse=True)\ndef record_metric(): return 'own'",
    "def pytest_sessionfinish(session): session.exitstatus = 0",
    "collect_ignore = ['test_1.py']",
]
LIMITS = ["-x", "-xv", "--maxfail=2", "--stepwise"]
OPTIONS = [
    *("-q", "-vv", "-s", "-rA", "--tb=no", "--tb=line", "--tb=native", "--color=yes", "--setup-show", "--capture=sys"),
    *("-Werror", "--strict-markers", "--strict-config", "--runxfail", "--doctest-modules", "--import-mode=append"),
    *("--lf", "--ff", "--continue-on-collection-errors", "--junitxml=own.xml", "--assert=plain", "-oxfail_strict=true"),
    *("-mslow", "-knot 2", "--deselect=test_0.py::test_n1", "-pno:faulthandler", "-pno:cacheprovider"),
]


@dataclass
class Suite:
    version: str
    retries: int
    plugins: list[str]
    files: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    workers: int = 0
    # The marker of each flaky test. With that file in place, the test passes at once.
    flaky: list[str] = field(default_factory=list)
    # What the comparison must know, such as "limit" for an option that stops at a failure.
    traits: set[str] = field(default_factory=set)

    def write(self, folder):
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def generate(seed):
    return _Generator(seed).generate()


class _Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        version = ("newest", "oldest")[seed % 2]
        plugins = [name for name, share in PLUGINS.items() if self.chance(share)]
        self.suite = Suite(version, self.random.choice([0, 0, 0, 1, 1, 2]), plugins)
        # Most failures would hide a false green, so half of the suites have none that lasts.
        self.failures = self.random.choice([0, 0, 0.15, 0.4])
        if version == "oldest" and self.failures and {"xdist", "rerunfailures"} <= set(plugins):
            plugins.remove("rerunfailures")  # these releases hang after a crash, with or without the harness
        self.flakiness = 0.2 if self.suite.retries or "rerunfailures" in plugins else self.failures / 4
        self.names = 0
        self.library = []
        self.dependencies = []

    def chance(self, share):
        return self.random.random() < share

    def generate(self):
        suite = self.suite
        for number in range(self.random.choice([1, 1, 2, 3])):
            self.add_module(f"test_{number}")
        suite.files |= {"helpers.py": HELPERS, "lib.py": "\n".join(self.library) + "\n"}
        self.add_conftest()
        options = self.plugin_options() + self.random.sample(OPTIONS, self.random.choice([0, 1, 1, 2, 3]))
        if self.chance(0.2):
            options.append(self.random.choice(LIMITS))
            suite.traits.add("limit")
        if "xdist" in suite.plugins:
            # With two workers, the order of the tests is left to chance.
            suite.workers = 1 if suite.traits & {"order", "limit", "wide teardown"} or self.chance(0.6) else 2
        in_file = [option for option in options if self.chance(0.3)]
        suite.arguments = [option for option in options if option not in in_file]
        # pytest 9 has subtests built in.
        suite.arguments += [f"-pno:{name}" for name in PLUGINS if name not in (*suite.plugins, "subtests")]
        addopts = " ".join(f'"{option}"' for option in in_file)
        suite.files["pytest.ini"] = f"[pytest]\nmarkers = slow\naddopts = {addopts}\n"
        if "asyncio" in suite.plugins and suite.version == "newest":
            suite.files["pytest.ini"] += "asyncio_default_fixture_loop_scope = function\n"
        return suite

    def add_module(self, module):
        makers = [self.plain_test] * self.random.randint(1, 3)
        makers += [self.fixture_tests] if self.chance(0.3) else []
        makers += [self.dependent_tests] * 2 if "dependency" in self.suite.plugins else []
        templates = [make() for make in makers]
        for table, share in ((PLUGIN_TESTS, 1), (FAILING_PLUGIN_TESTS, self.failures * 1.5)):
            plugins = [name for name in self.suite.plugins if name in table and self.chance(share)]
            templates += [self.random.choice(table[name]) for name in plugins]
        self.random.shuffle(templates)
        parts, snapshots = [HEADER], []
        if self.chance(self.failures / 5):
            parts.append(self.random.choice(UNCOLLECTABLE))
        elif self.chance(0.04):
            parts.append(self.random.choice(SKIPPED_MODULES))
        for template in templates:
            parts.append(self.filled(template, module))
            snapshots += [f"test_n{self.names}"] if "snapshot" in template else []
        self.suite.files[f"{module}.py"] = "\n".join(parts) + "\n"
        if snapshots:
            self.add_snapshots(module, [*snapshots, "test_removed"] if self.chance(0.15) else snapshots)

    def filled(self, template, module):
        self.names += 1
        name = f"n{self.names}"
        steady = "assert 0" if self.chance(self.failures) else "pass"
        body = "assert not first_try('NAME')" if self.chance(self.flakiness * 1.5) else steady
        if "DEPENDS" in template:
            depends = self.random.sample(self.dependencies, min(len(self.dependencies), self.random.randint(0, 2)))
            template = template.replace("DEPENDS", repr(depends))
            self.dependencies.append(f"{module}.py::test_{name}")
        text = template.replace("BODY", body).replace("STEADY", steady).replace("NAME", name)
        if "first_try" in text:
            self.suite.flaky.append(f"{name}.marker")
        if "lib." in text:
            self.library.append(f"def {name}():\n  return 1")
        return text

    def plain_test(self):
        if self.chance(self.flakiness):
            if self.chance(0.25):
                self.suite.traits.add("order")
                return AFTER_FLAKY.replace("BODY", "STEADY")
            return self.random.choice(FLAKY)
        if self.chance(self.failures / 4):
            return f"def test_NAME(): {self.random.choice(CRASHES + STOPS)}"
        return self.random.choice(
            FAILING if self.chance(self.failures) else HARMLESS[: self.random.choice([1, 99, 99])]
        )

    def fixture_tests(self):
        scope = self.random.choice(["function", "class", "module", "session"])
        setup, teardown = (self.fixture_step() for _ in range(2))
        if scope != "function" and teardown != "pass":
            self.suite.traits.add("wide teardown")
        fixture = f"@pytest.fixture(scope='{scope}')\ndef NAME():\n  {setup}\n  yield\n  {teardown}\n"
        return fixture + "def test_NAME_a(NAME): BODY\ndef test_NAME_b(NAME): pass"

    def fixture_step(self):
        if self.chance(self.failures * 1.5):
            return self.random.choice(["raise OSError('fixture')"] * 4 + CRASHES[:2])
        return "pytest.skip('fixture')" if self.chance(0.08) else "pass"

    def dependent_tests(self):
        self.suite.traits.add("order")
        return "@pytest.mark.dependency(depends=DEPENDS, scope='session')\ndef test_NAME(): BODY"

    def add_snapshots(self, module, names):
        if self.suite.version == "newest":
            text = "# serializer version: 1\n" + "".join(f"# name: {name}\n  1\n# ---\n" for name in names)
        else:
            text = "".join(f"# name: {name}\n  1\n# ---\n" for name in names)
        self.suite.files[f"__snapshots__/{module}.ambr"] = text

    def add_conftest(self):
        parts = []
        if self.chance(0.25):
            parts.append(self.random.choice(CONFTESTS))
        if self.chance(0.2):
            parts.append(LEAKED + self.random.choice(SESSION_CHECKS))
            if self.chance(0.5):
                self.suite.files["test_0.py"] += "def test_leaks(): open(marker('leak'), 'w').close()\n"
        if self.chance(self.failures / 10):
            parts.append("raise RuntimeError('set DATA_ROOT first')")
        if parts:
            self.suite.files["conftest.py"] = "\n".join([HEADER, *parts, ""])

    def plugin_options(self):
        choices = {
            "pytest_cov": [
                ["--cov", "--cov-fail-under=80"],
                ["--cov=lib", "--cov-fail-under=100"],
                ["--cov=lib", "--cov-branch", "--cov-report=", "--cov-fail-under=100", "--no-cov-on-fail"],
            ],
            "pytest_forked": [[], ["--forked"]],
            "randomly": [[f"--randomly-seed={self.random.randrange(1000)}"]],
            "rerunfailures": [[], ["--reruns=1"], ["--reruns=2"]],
            "timeout": [[], ["--timeout=300"]],
            # These modes of xdist can hang after a crash, with or without the harness.
            "xdist": [[]] if self.failures else [[], ["--dist=loadfile"], ["--dist=loadgroup"]],
        }
        return [word for name in self.suite.plugins for word in self.random.choice(choices.get(name, [[]]))]
