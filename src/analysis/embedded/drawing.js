// Making elements. Text only ever becomes a text node, so a layer's name is never read as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const caption = (...children) => html("p", { class: "caption" }, ...children);
const label = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);
const rule = (x1, y1, x2, y2) => svg("line", { class: "rule", x1, y1, x2, y2 });

/** Three significant digits, and never an exponent. */
const rounded = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 3 });
const signed = (value, text = rounded(value)) => (value > 0 ? "+" : "") + text;
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);

function withPrefix(value) {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 5);
  return rounded(value / 1000 ** power) + ["", " k", " M", " G", " T", " P"][power];
}

/** Maps [low, high] onto [from, to]. */
const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);

/** About five round values from `low` to `high`. */
function ticks(low, high) {
  const rough = (high - low) / 5 || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  const values = [];
  for (let i = Math.ceil(low / step); i * step <= high; ++i) values.push(i * step + 0);
  return values;
}

const KINDS = ["conv", "matmul", "attention", "reformat", "other"];
const kindOf = (layer) => (layer.is_reformat ? "reformat" : KINDS.includes(layer.kind) ? layer.kind : "other");
const paint = (name) => `var(--${name})`;

const legend = (names) =>
  names.flatMap((name) => [html("span", { class: "swatch", style: `background: ${paint(name)}` }), name]);
