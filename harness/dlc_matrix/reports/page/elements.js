"use strict";
// Strings are added to the page only through append() and setAttribute(), so they are never parsed as HTML.
const run = JSON.parse(document.getElementById("data").textContent);

function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value || value === 0) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}
const el = (tag, attributes = {}, ...children) => populate(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const pluralize = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const mark = (cell) => el("span", { class: `mark ${cell.tone}`, "aria-hidden": "true" }, cell.mark);
const cellLink = (cellIndex, text) => el("a", { href: `#cell-${cellIndex}`, title: run.cells[cellIndex].id }, text ?? run.cells[cellIndex].id);
const fileLink = (cell, name) => el("a", { href: `cells/${encodeURIComponent(cell.id)}/${name}` }, name);
const withInlineCode = (text) => text.split(/`([^`]+)`/).map((part, n) => (n % 2 ? el("code", {}, part) : part));
const list = (items) => el("ul", {}, items.map((item) => el("li", {}, item)));
const definitionList = (pairs) =>
  el("dl", {}, pairs.filter(([, value]) => value).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

// A <details> element whose content is created when it is first opened.
function lazyDetails(attributes, title, content) {
  const node = el("details", attributes, el("summary", {}, title));
  node.addEventListener("toggle", () => node.children.length === 1 && node.append(content()));
  return node;
}

// Draws the first `step` items into `container`, and returns a button that draws more.
function paginate(container, items, step, draw) {
  let shown = 0;
  const button = el("button", { class: "more", click: more });
  function more() {
    container.append(...items.slice(shown, (shown += step)).map(draw));
    button.hidden = shown >= items.length;
    button.textContent = `Show ${Math.min(step, items.length - shown)} more of ${items.length.toLocaleString("en")}`;
  }
  container.replaceChildren();
  more();
  return button;
}

function select(label, options, change) {
  return el("select", { "aria-label": label, change }, options.map(([value, text]) => el("option", { value }, text)));
}
