const OUTCOMES = {
  p: ["✓", "good", "passed"],
  f: ["✗", "bad", "failed"],
  e: ["!", "bad", "error"],
  r: ["↻", "unsure", "passed on a retry"],
  s: ["–", "", "skipped"],
  "-": ["", "", "not in this cell"],
};
const TEST_FILTERS = {
  all: ["All tests", () => true],
  failing: ["Failing", (letters) => /[fe]/.test(letters)],
  differing: ["Differing between cells", (letters) => new Set(letters.replaceAll("-", "")).size > 1],
  skipped: ["Skipped somewhere", (letters) => letters.includes("s")],
  never: ["Never run", (letters) => /^[s-]*s[s-]*$/.test(letters)],
  flaky: ["Flaky", (letters) => letters.includes("r")],
};

// Labels each cell with the axes that vary, which is shorter than its id.
function cellLabels() {
  const labels = [];
  for (const grid of run.grids) {
    for (const [row, cellIndexes] of grid.rows) {
      cellIndexes.forEach((cellIndex, column) => {
        const parts = [run.grids.length > 1 && grid.table, ...row.split(", "), `${grid.column_title} ${grid.columns[column]}`.trim()];
        if (cellIndex !== null) labels[cellIndex] = parts.filter(Boolean);
      });
    }
  }
  return labels;
}

function testRow([test, letters, messages], cellIndexes) {
  const worst = messages.f ?? messages.e ?? messages.r ?? messages.s;
  const marks = cellIndexes.map((cellIndex) => {
    const [sign, tone, word] = OUTCOMES[letters[cellIndex]];
    return el("td", { class: tone, title: `${word}: ${run.cells[cellIndex].id}`, "aria-label": word }, sign);
  });
  return el("tr", {}, el("th", { scope: "row" }, test, worst && el("small", {}, worst)), marks);
}

function testsSection() {
  const labels = cellLabels();
  const isFailing = (row) => Number(/[fe]/.test(row[1]));
  const rows = [...run.tests].sort((one, other) => isFailing(other) - isFailing(one));
  const search = el("input", { type: "search", placeholder: "Name or message", "aria-label": "Search tests", input: draw });
  const kind = select("Which tests", Object.entries(TEST_FILTERS).map(([key, [text]]) => [key, text]), draw);
  const where = select("Which cells", [["all", "All cells"], ...run.cells.map((cell, cellIndex) => [cellIndex, cell.id])], draw);
  const count = el("span", { class: "dim", role: "status" });
  const table = el("div", { class: "scroll" });

  function draw() {
    const everywhere = where.value === "all";
    const cellIndexes = everywhere ? [...run.cells.keys()] : [Number(where.value)];
    const words = search.value.toLowerCase();
    const chosen = rows.filter(([test, letters, messages]) => {
      const seen = everywhere ? letters : letters[cellIndexes[0]];
      const text = [test, ...Object.values(messages)].join("\n").toLowerCase();
      return seen !== "-" && TEST_FILTERS[kind.value][1](seen) && text.includes(words);
    });
    const many = cellIndexes.length > 8;
    // With many columns, put the failing cells first so that they are visible without scrolling.
    const failing = new Set(many ? cellIndexes.filter((cellIndex) => chosen.some((row) => "fe".includes(row[1][cellIndex]))) : []);
    cellIndexes.sort((one, other) => failing.has(other) - failing.has(one));
    const headings = cellIndexes.map((cellIndex) => el("th", { scope: "col" }, cellLink(cellIndex, labels[cellIndex].join(many ? " · " : "\n"))));
    const body = el("tbody");
    const more = paginate(body, chosen, 25, (row) => testRow(row, cellIndexes));
    const head = el("thead", {}, el("tr", {}, el("th", { scope: "col" }, "Test"), headings));
    table.replaceChildren(el("table", { class: many ? "tests many" : "tests" }, head, body), more);
    count.textContent = pluralize(chosen.length, "test");
  }

  if (rows.some(isFailing)) kind.value = "failing";
  draw();
  const key = Object.values(OUTCOMES).filter(([sign]) => sign)
    .map(([sign, tone, word]) => el("span", {}, el("span", { class: `mark ${tone}` }, sign), ` ${word}`));
  return el("div", { class: "card" },
    el("div", { class: "filters" }, search, kind, where, count), el("div", { class: "legend dim" }, key), table);
}
