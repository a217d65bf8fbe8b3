const PLOT = { width: 320, height: 170, left: 56, right: 10, top: 16, bottom: 24 };
// Each series has its own marker and dash pattern, so that it can be followed without colour.
const SHAPES = ["M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "M-4-4h8v8h-8z", "M0-5l5 9h-10z", "M0-5l5 5l-5 5l-5-5z"];
const DASHES = ["", "6 3", "2 3"];

const stroke = (series, points) => svg("polyline", {
  points: points.join(" "), fill: "none", "stroke-width": 1.5,
  stroke: `var(--series-${series % 5})`, "stroke-dasharray": DASHES[series % DASHES.length],
});
const dot = (series, [x, y], title) => svg("path", {
  d: SHAPES[series % SHAPES.length], transform: `translate(${x} ${y})`, "stroke-width": 1.5,
  stroke: `var(--series-${series % 5})`, fill: series % 2 ? "none" : `var(--series-${series % 5})`,
}, title && svg("title", {}, title));

// Returns round tick values that span all of `values`.
function ticksFor(values) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= Math.abs(high) * 1e-6) {
    const margin = Math.abs(high) / 10 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const unit = 10 ** Math.floor(Math.log10((high - low) / 3));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (factor * unit) <= 4);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, n) => Number(((first + n) * step).toPrecision(12)));
}

function tickText(value) {
  const plain = String(value);
  return plain.length > 8 && value.toExponential().length < plain.length ? value.toExponential() : plain;
}

function plotCard(metric, axis, seriesByCell) {
  const finite = metric.points.filter(([, value]) => typeof value === "number");
  const limits = metric.limits ?? [];
  const values = [...finite.map(([, value]) => value), ...limits];
  const ticks = ticksFor(values.length > 0 ? values : [0]);
  const floor = PLOT.height - PLOT.bottom;
  const end = PLOT.width - PLOT.right;
  const column = (cellIndex) => axis.order.indexOf(axis.values[cellIndex]);
  const x = (at) => PLOT.left + ((at + 0.5) * (end - PLOT.left)) / axis.order.length;
  const y = (value) => floor - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (floor - PLOT.top);
  const level = (kind, value) => svg("line", { class: kind, x1: PLOT.left, x2: end, y1: y(value), y2: y(value) });
  const lines = [...new Set(finite.map(([cellIndex]) => seriesByCell[cellIndex]))].map((series) => {
    const own = finite.filter(([cellIndex]) => seriesByCell[cellIndex] === series).sort((a, b) => column(a[0]) - column(b[0]));
    const points = own.map(([cellIndex, value]) => [x(column(cellIndex)), y(value)]);
    return [stroke(series, points), own.map(([cellIndex, value], n) => dot(series, points[n], `${value} in ${run.cells[cellIndex].id}`))];
  });
  const labelStep = Math.ceil(axis.order.length / 5);
  const description = metric.points.map(([cellIndex, value]) => `${value} in ${run.cells[cellIndex].id}`).slice(0, 20).join("; ");
  return el("figure", { class: "card" },
    el("figcaption", {}, el("b", {}, metric.name), el("small", { class: "dim" }, metric.test || "from the log")),
    svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": description },
      ticks.map((tick) => [level("rule", tick), svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, tickText(tick))]),
      limits.map((limit) => [level("limit", limit), svg("text", { class: "alarm", x: end, y: y(limit) - 4, "text-anchor": "end" }, `gate ${limit}`)]),
      axis.order.map((value, at) => at % labelStep === 0 && svg("text", { x: x(at), y: PLOT.height - 6, "text-anchor": "middle" }, value)),
      lines,
      metric.points.filter(([, value]) => typeof value !== "number").map(([cellIndex, value]) =>
        svg("text", { class: "alarm", x: x(column(cellIndex)), y: 10, "text-anchor": "middle" }, value, svg("title", {}, run.cells[cellIndex].id)))));
}

function metricsSection() {
  const byCell = { name: "cell", values: run.cells.map((_, cellIndex) => `#${cellIndex + 1}`) };
  const axes = run.axes.length > 0 ? run.axes : [{ ...byCell, order: byCell.values }];
  const across = select("Plot across", axes.map((axis, n) => [n, `across ${axis.name}`]), draw);
  const search = el("input", { type: "search", placeholder: "Metric or test", "aria-label": "Search metrics", input: draw });
  const [legend, plots, more] = [el("div", { class: "legend" }), el("div", { class: "plots" }), el("div")];
  const measured = [...new Set(run.metrics.flatMap((metric) => metric.points.map(([cellIndex]) => cellIndex)))];
  // Whether the value of the second axis determines the value of the first.
  const isDeterminedBy = (one, other) =>
    new Set(measured.map((cellIndex) => `${one.values[cellIndex]} ${other.values[cellIndex]}`)).size === other.order.length;

  function draw() {
    const axis = axes[across.value];
    const others = axes.filter((other, n) => ![axis, ...axes.slice(0, n)].some((earlier) => isDeterminedBy(other, earlier)));
    const seriesLabel = (cellIndex) => others.map((other) => `${other.name} ${other.values[cellIndex]}`).join(", ");
    const labels = [...new Set(measured.map(seriesLabel))];
    const seriesByCell = run.cells.map((_, cellIndex) => labels.indexOf(seriesLabel(cellIndex)));
    legend.replaceChildren(...labels.filter(Boolean).slice(0, 20).map((label, series) =>
      el("span", {}, svg("svg", { viewBox: "0 0 34 12" }, stroke(series, [[0, 6], [34, 6]]), dot(series, [17, 6])), label)));
    const chosen = run.metrics.filter((one) => `${one.name} ${one.test}`.toLowerCase().includes(search.value.toLowerCase()));
    more.replaceChildren(paginate(plots, chosen, 6, (metric) => plotCard(metric, axis, seriesByCell)));
  }

  across.value = axes.reduce((best, axis, n) => (axis.order.length > axes[best].order.length || axis.name === "transformers" ? n : best), 0);
  draw();
  return [el("div", { class: "filters" }, search, across), legend, plots, more];
}
