function tile(cellIndex) {
  const cell = run.cells[cellIndex];
  const deviations = cell.deviations.length > 0 && el("small", {}, `deviates in ${cell.deviations.join(", ")}`);
  const link = { class: `tile ${cell.tone}`, href: `#cell-${cellIndex}`, title: `${cell.id}: ${cell.tests}` };
  return el("a", link, el("b", {}, `${cell.mark} ${cell.label}`), el("small", { class: "counts" }, cell.tests), deviations);
}

function gridCard(grid) {
  const head = el("tr", {}, el("th", { class: "dim" }, grid.table && `table ${grid.table}`),
    grid.columns.map((column) => el("th", { scope: "col" }, el("span", { class: "dim" }, grid.column_title), ` ${column}`)));
  const rows = grid.rows.map(([label, cellIndexes]) =>
    el("tr", {}, el("th", { scope: "row" }, label), cellIndexes.map((cellIndex) => el("td", {}, cellIndex !== null && tile(cellIndex)))));
  return el("div", { class: "card scroll" },
    el("table", { class: run.cells.length > 24 ? "grid compact" : "grid" }, el("thead", {}, head), el("tbody", {}, rows)));
}

function commandLine(line) {
  const text = el("pre", {}, line);
  async function copy({ target }) {
    getSelection().selectAllChildren(text);
    // The clipboard API needs a secure context. Without it, the line stays selected for the user to copy.
    await navigator.clipboard?.writeText(line).then(() => (target.textContent = "Copied"), () => {});
  }
  return el("div", { class: "command" }, text, el("button", { click: copy }, "Copy"));
}

function collapsibleList(items, noun, draw) {
  if (items.length === 0) return null;
  if (items.length <= 3) return items.map((item) => el("div", {}, draw(item)));
  return lazyDetails({}, pluralize(items.length, noun), () => list(items.map(draw)));
}

function findingDetails(finding) {
  const where = (cellIndex) => [cellLink(cellIndex), " · ", fileLink(run.cells[cellIndex], "log.txt")];
  return [
    ["Tests", collapsibleList(finding.tests, "test", (test) => el("code", {}, test))],
    ["Cells", collapsibleList(finding.cells, "cell", where)],
    ["Repeat", finding.commands.repeat && commandLine(finding.commands.repeat)],
    ["Settle", finding.commands.settle && commandLine(finding.commands.settle)],
    ["Bisect", finding.commands.bisect && commandLine(finding.commands.bisect)],
  ];
}

function causeCard(cause) {
  const [first, ...others] = cause.findings;
  const found = cause.diagnosis;
  const causeLabel = found?.confidence === "likely" ? "Likely cause" : "Cause";
  const heading = (finding) => [el("h3", {}, finding.sentence), finding.evidence && el("p", { class: "dim" }, finding.evidence)];
  const more = () => {
    const container = el("div");
    const draw = (finding) => el("div", { class: "finding" }, heading(finding), definitionList(findingDetails(finding)));
    return el("div", {}, container, paginate(container, others, 20, draw));
  };
  return el("article", { class: `card cause ${run.cells[first.cells[0]].tone}` },
    heading(first),
    definitionList([
      ["Error", el("code", {}, cause.title)],
      [causeLabel, found && [withInlineCode(found.cause), " ", el("span", { class: "dim" }, `(${found.blame})`)]],
      ["Raised", found?.origin],
      ["Fix", found && withInlineCode(found.fix)],
      ["Evidence", found?.evidence.some((line) => !line.includes(cause.title)) && el("pre", {}, found.evidence.join("\n"))],
      ...findingDetails(first),
    ]),
    cause.log && lazyDetails({ class: "log" }, `Output in ${run.cells[first.cells[0]].id}`, () => el("pre", {}, cause.log)),
    others.length > 0 && lazyDetails({}, `The same cause, in ${pluralize(others.length, "more group")} of tests`, more));
}

function causesSection() {
  const container = el("div");
  return [container, paginate(container, run.causes, 20, causeCard)];
}

function modelsSection() {
  const container = el("div");
  const draw = ([test, sentence]) => el("div", { class: "card" }, el("code", {}, test), el("p", {}, `${sentence}.`));
  return [container, paginate(container, run.models, 20, draw)];
}

function changesSection() {
  const container = el("div");
  const draw = ([cellIndex, lines]) => el("div", { class: "card" }, cellLink(cellIndex),
    definitionList(lines.map(([heading, text]) => [heading[0].toUpperCase() + heading.slice(1), text.replaceAll(" -> ", " → ")])));
  return [el("p", {}, `${run.changes.summary}.`), container, paginate(container, run.changes.cells, 10, draw)];
}

function leftOutSection() {
  return run.omissions.filter((omission) => omission.cells.length > 0).map((omission) => {
    const names = () => {
      const container = el("ul");
      return el("div", {}, container, paginate(container, omission.cells, 200, (id) => el("li", {}, id)));
    };
    return lazyDetails({ class: "card" }, `${pluralize(omission.cells.length, "cell")}, by --${omission.kind}`, names);
  });
}

function cellCard(cell, cellIndex) {
  const title = [mark(cell), el("b", {}, cell.label), el("span", {}, cell.id),
    el("span", { class: "dim" }, [cell.tests, cell.time].filter(Boolean).join(" · "))];
  return lazyDetails({ class: "card cell", id: `cell-${cellIndex}` }, title, () => definitionList([
    ["Notes", cell.notes.length > 0 && list(cell.notes)],
    ["Versions", Object.entries(cell.versions).map((pair) => pair.join(" ")).join(", ")],
    ["GPUs", cell.gpus.join(", ")],
    ["Ran in", [cell.runtime, cell.image].filter(Boolean).join(", ")],
    ["Files", [fileLink(cell, "log.txt"), " · ", fileLink(cell, "junit.xml"), " · ", fileLink(cell, "artifacts")]],
  ]));
}
