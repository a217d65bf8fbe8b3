"""The `runs-on` setting: which of GitHub's runners take a cell."""

from dataclasses import dataclass

from dlc_matrix.catalog.frameworks import AARCH64
from dlc_matrix.matrix import values

RUNNER_KEYS = ("group", "labels")
_read_label = values.matching(r"[^\x00-\x1f,]{1,256}", 'one label, or a list such as ["self-hosted", "gpu"]')


@dataclass(frozen=True)
class Runners:
    labels: tuple[str, ...] = ()
    group: str | None = None

    def for_workflow(self) -> object:
        """As a job's `runs-on` takes it."""
        if self.group:
            return {"group": self.group, **({"labels": list(self.labels)} if self.labels else {})}
        return list(self.labels)


GPU_RUNNERS = Runners(("self-hosted", "linux", "gpu"))
CPU_RUNNERS = Runners(("ubuntu-latest",))
ARM_GPU_RUNNERS = Runners(("self-hosted", "linux", "ARM64", "gpu"))
ARM_CPU_RUNNERS = Runners(("ubuntu-24.04-arm",))


def default_runners(platform: str | None, *, gpus: bool) -> Runners:
    if platform == AARCH64:
        return ARM_GPU_RUNNERS if gpus else ARM_CPU_RUNNERS
    return GPU_RUNNERS if gpus else CPU_RUNNERS


def read_runners(value: object) -> Runners:
    raw = values.table(value, "", RUNNER_KEYS) if isinstance(value, dict) else {"labels": value}
    labels = tuple(dict.fromkeys(map(_read_label, values.several(raw.get("labels", [])))))
    if not (labels or "group" in raw):
        raise values.expected('at least one label, or { group = "…" }', value)
    return Runners(labels, values.text(raw["group"]).strip() if "group" in raw else None)
