function tile(place) {
  const cell = run.cells[place];
  const deviations = cell.deviations.length > 0 && el("small", {}, `deviates in ${cell.deviations.join(", ")}`);
  const link = { class: `tile ${cell.tone}`, href: `#cell-${place}`, title: `${cell.id}: ${cell.tests}` };
  return el("a", link, el("b", {}, `${cell.mark} ${cell.label}`), el("small", { class: "counts" }, cell.tests), deviations);
}

function gridCard(grid) {
  const head = el("tr", {}, el("th", { class: "dim" }, grid.table && `table ${grid.table}`),
    grid.columns.map((column) => el("th", { scope: "col" }, el("span", { class: "dim" }, grid.column_title), ` ${column}`)));
  const rows = grid.rows.map(([label, places]) =>
    el("tr", {}, el("th", { scope: "row" }, label), places.map((place) => el("td", {}, place !== null && tile(place)))));
  return el("div", { class: "card scroll" },
    el("table", { class: run.cells.length > 24 ? "grid compact" : "grid" }, el("thead", {}, head), el("tbody", {}, rows)));
}

function commandLine(line) {
  const text = el("pre", {}, line);
  async function copy({ target }) {
    getSelection().selectAllChildren(text);
    // A page that is not served securely has no clipboard, and then the line is left selected.
    await navigator.clipboard?.writeText(line).then(() => (target.textContent = "Copied"), () => {});
  }
  return el("div", { class: "command" }, text, el("button", { click: copy }, "Copy"));
}

function few(items, noun, draw) {
  if (items.length === 0) return null;
  if (items.length <= 3) return items.map((item) => el("div", {}, draw(item)));
  return folded({}, counted(items.length, noun), () => list(items.map(draw)));
}

function findingTerms(finding) {
  const where = (place) => [cellLink(place), " · ", fileLink(run.cells[place], "log.txt")];
  return [
    ["Tests", few(finding.tests, "test", (test) => el("code", {}, test))],
    ["Cells", few(finding.cells, "cell", where)],
    ["Repeat", finding.commands.repeat && commandLine(finding.commands.repeat)],
    ["Settle", finding.commands.settle && commandLine(finding.commands.settle)],
    ["Bisect", finding.commands.bisect && commandLine(finding.commands.bisect)],
  ];
}

function causeCard(cause) {
  const [first, ...others] = cause.findings;
  const found = cause.diagnosis;
  const told = (finding) => [el("h3", {}, finding.sentence), finding.evidence && el("p", { class: "dim" }, finding.evidence)];
  const more = () => {
    const holder = el("div");
    const draw = (finding) => el("div", { class: "finding" }, told(finding), terms(findingTerms(finding)));
    return el("div", {}, holder, paged(holder, others, 20, draw));
  };
  return el("article", { class: `card cause ${run.cells[first.cells[0]].tone}` },
    told(first),
    terms([
      ["Error", el("code", {}, cause.title)],
      ["Cause", found && [prose(found.cause), " ", el("span", { class: "dim" }, `(${found.blame})`)]],
      ["Fix", found && prose(found.fix)],
      ["Shown by", found?.evidence.some((line) => !line.includes(cause.title)) && el("pre", {}, found.evidence.join("\n"))],
      ...findingTerms(first),
    ]),
    cause.log && folded({ class: "log" }, `Output in ${run.cells[first.cells[0]].id}`, () => el("pre", {}, cause.log)),
    others.length > 0 && folded({}, `The same cause, in ${counted(others.length, "more group")} of tests`, more));
}

function causesSection() {
  const holder = el("div");
  return [holder, paged(holder, run.causes, 20, causeCard)];
}

function changesSection() {
  const holder = el("div");
  const draw = ([place, lines]) => el("div", { class: "card" }, cellLink(place),
    terms(lines.map(([heading, text]) => [heading[0].toUpperCase() + heading.slice(1), text.replaceAll(" -> ", " → ")])));
  return [el("p", {}, `${run.changes.summary}.`), holder, paged(holder, run.changes.cells, 10, draw)];
}

function leftOutSection() {
  return run.omissions.filter((omission) => omission.cells.length > 0).map((omission) => {
    const names = () => {
      const holder = el("ul");
      return el("div", {}, holder, paged(holder, omission.cells, 200, (id) => el("li", {}, id)));
    };
    return folded({ class: "card" }, `${counted(omission.cells.length, "cell")}, by --${omission.kind}`, names);
  });
}

function cellCard(cell, place) {
  const title = [mark(cell), el("b", {}, cell.label), el("span", {}, cell.id),
    el("span", { class: "dim" }, [cell.tests, cell.time].filter(Boolean).join(" · "))];
  return folded({ class: "card cell", id: `cell-${place}` }, title, () => terms([
    ["Notes", cell.notes.length > 0 && list(cell.notes)],
    ["Versions", Object.entries(cell.versions).map((pair) => pair.join(" ")).join(", ")],
    ["GPUs", cell.gpus.join(", ")],
    ["Ran in", [cell.runtime, cell.image].filter(Boolean).join(", ")],
    ["Files", [fileLink(cell, "log.txt"), " · ", fileLink(cell, "junit.xml"), " · ", fileLink(cell, "artifacts")]],
  ]));
}
