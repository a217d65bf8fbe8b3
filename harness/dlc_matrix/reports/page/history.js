const shortTime = (time) => `${time.slice(0, 10)} ${time.slice(11, 16)}`;

function flakyCard() {
  const body = el("tbody");
  const draw = ([test, cellIndex, flaky, runs]) => el("tr", {},
    el("th", { scope: "row" }, test), el("td", {}, cellLink(cellIndex)),
    el("td", {}, `${Math.round((100 * flaky) / runs)}%`), el("td", {}, `${flaky} of ${runs}`));
  const more = paginate(body, run.history.flaky, 25, draw);
  const head = el("tr", {}, ["Flaky test", "Cell", "Rate", "Runs"].map((title) => el("th", { scope: "col" }, title)));
  return el("div", { class: "card scroll" }, el("table", { class: "flaky" }, el("thead", {}, head), body), more);
}

// Each cell is one series, and each run is one column.
function timePlotCard(metric, seriesByCell) {
  const times = [...new Set(metric.points.map(([, , time]) => time))].sort((one, other) => one - other);
  const floor = PLOT.height - PLOT.bottom;
  const end = PLOT.width - PLOT.right;
  const finite = metric.points.filter(([, value]) => typeof value === "number");
  const ticks = ticksFor(finite.length > 0 ? finite.map(([, value]) => value) : [0]);
  const x = (time) => PLOT.left + ((times.indexOf(time) + 0.5) * (end - PLOT.left)) / times.length;
  const y = (value) => floor - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (floor - PLOT.top);
  const describe = ([cellIndex, value, time]) => `${value} in ${run.cells[cellIndex].id} at ${shortTime(run.history.times[time])}`;
  const lines = [...new Set(finite.map(([cellIndex]) => cellIndex))].map((cellIndex) => {
    const own = finite.filter(([other]) => other === cellIndex);
    const points = own.map(([, value, time]) => [x(time), y(value)]);
    return [stroke(seriesByCell.get(cellIndex), points), own.map((point, n) => dot(seriesByCell.get(cellIndex), points[n], describe(point)))];
  });
  const label = (time, at, anchor) => svg("text", { x: at, y: PLOT.height - 6, "text-anchor": anchor }, shortTime(run.history.times[time]));
  return el("figure", { class: "card" },
    el("figcaption", {}, el("b", {}, metric.name), el("small", { class: "dim" }, metric.test || "from the log")),
    svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": metric.points.slice(-20).map(describe).join("; ") },
      ticks.map((tick) => [
        svg("line", { class: "rule", x1: PLOT.left, x2: end, y1: y(tick), y2: y(tick) }),
        svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, tickText(tick))]),
      label(times[0], PLOT.left, "start"), label(times.at(-1), end, "end"),
      lines,
      metric.points.filter(([, value]) => typeof value !== "number").map((point) =>
        svg("text", { class: "alarm", x: x(point[2]), y: 10, "text-anchor": "middle" }, point[1], svg("title", {}, describe(point))))));
}

function timePlots() {
  const cellIndexes = [...new Set(run.history.metrics.flatMap((metric) => metric.points.map(([cellIndex]) => cellIndex)))].sort((one, other) => one - other);
  const seriesByCell = new Map(cellIndexes.map((cellIndex, series) => [cellIndex, series]));
  const search = el("input", { type: "search", placeholder: "Metric or test", "aria-label": "Search the history", input: draw });
  const where = select("Cells to plot", [["all", "All cells"], ...cellIndexes.map((cellIndex) => [cellIndex, run.cells[cellIndex].id])], draw);
  const [legend, plots, more] = [el("div", { class: "legend" }), el("div", { class: "plots" }), el("div")];

  function draw() {
    const shown = (cellIndex) => where.value === "all" || cellIndex === Number(where.value);
    legend.replaceChildren(...cellIndexes.filter(shown).slice(0, 20).map((cellIndex) =>
      el("span", {}, svg("svg", { viewBox: "0 0 34 12" }, stroke(seriesByCell.get(cellIndex), [[0, 6], [34, 6]]), dot(seriesByCell.get(cellIndex), [17, 6])), run.cells[cellIndex].id)));
    const chosen = run.history.metrics
      .filter((metric) => `${metric.name} ${metric.test}`.toLowerCase().includes(search.value.toLowerCase()))
      .map((metric) => ({ ...metric, points: metric.points.filter(([cellIndex]) => shown(cellIndex)) }))
      .filter((metric) => metric.points.length > 0);
    more.replaceChildren(paginate(plots, chosen, 6, (metric) => timePlotCard(metric, seriesByCell)));
  }

  draw();
  return [el("div", { class: "filters" }, search, where), legend, plots, more];
}

function historySection() {
  const { summary, flaky, metrics } = run.history;
  return [el("p", { class: "dim" }, summary), flaky.length > 0 && flakyCard(), metrics.length > 0 && timePlots()];
}
