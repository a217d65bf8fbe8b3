const sections = [
  ["grid", "Grid", true, () => run.grids.map(gridCard)],
  ["failures", "Failures, by cause", run.causes.length > 0, causesSection],
  ["models", "Model outputs that differ", run.models.length > 0, modelsSection],
  ["changes", "What changed", run.changes, changesSection],
  ["tests", "Tests", run.tests.length > 0, testsSection],
  ["metrics", "Metrics", run.metrics.length > 0, metricsSection],
  ["history", "History", run.history, historySection],
  ["cells", "Cells", true, () => run.cells.map(cellCard)],
  ["left-out", "Left out", run.omissions.some((omission) => omission.cells.length > 0), leftOutSection],
].filter(([, , wanted]) => wanted);

function verdictMark() {
  if (run.code === 0 && run.omissions.length === 0 && run.cells.every((cell) => cell.status === "passed")) return { tone: "good", mark: "✓" };
  return run.code === 1 ? { tone: "bad", mark: "✗" } : { tone: "unsure", mark: run.code === 0 ? "◐" : "○" };
}

function deviationsLead() {
  const deviating = run.cells.filter((cell) => cell.deviations.length > 0);
  const kinds = [...new Set(deviating.flatMap((cell) => cell.deviations))].join(", ");
  return kinds && `${pluralize(deviating.length, "cell")} deviated from what the matrix asks for, in ${kinds}.`;
}

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
  target?.scrollIntoView();
}

document.querySelector("h1").prepend(mark(verdictMark()));
populate(document.getElementById("verdict"), {}, [
  run.lead && el("p", { class: "lead" }, `${run.lead}.`),
  run.omissions.map((omission) => el("p", { class: "omission unsure" }, `${omission.message}.`)),
  run.coverage && el("p", {}, run.coverage.linked ? el("a", { href: "coverage/index.html" }, run.coverage.text) : run.coverage.text),
  deviationsLead() && el("p", { class: "dim" }, deviationsLead()),
  el("nav", {}, sections.map(([id, title]) => el("a", { href: `#${id}` }, title))),
]);
populate(document.querySelector("main"), {}, sections.map(([id, title, , draw]) => el("section", { id }, el("h2", {}, title), draw())));
addEventListener("hashchange", openTarget);
openTarget();
