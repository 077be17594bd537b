// Turns the JSON of a profile or a diff into the page.

const data = JSON.parse(document.getElementById("data").textContent);
const isDiff = data.format === "burnish-diff";
const profile = isDiff ? data.after : data;
const byId = (id) => document.getElementById(id);
const direction = (change) => (change > 0 ? "loss" : change < 0 ? "gain" : "level");
const definition = ([what, value]) => html("div", {}, html("dt", {}, what), html("dd", {}, value));

const rows = data.layers.map((layer, id) => ({
  ...layer,
  id,
  value: isDiff ? layer.change_ms : layer.ms,
  floor: layer.floor_ms,
  colour: isDiff ? direction(Math.abs(layer.change_ms) > 0.02 * layer.before_ms ? layer.change_ms : 0) : kindOf(layer),
  summary: `${isDiff ? signed(layer.change_ms) : rounded(layer.ms)} ms`,
}));
// A change may stand for several layers of the later side.
const owners = isDiff ? new Map(rows.flatMap((row) => row.after_layers.map((i) => [i, row]))) : new Map(rows.entries());

const changed = (before, after) => (before === after ? after : `${before || "(none)"} \u2192 ${after || "(none)"}`);
const milliseconds = (value) => value.toFixed(4);
const column = (title, get, format) => ({ title, get, format });
const columns = isDiff
  ? [
      column("Layer", (row) => row.name),
      column("Change (ms)", (row) => row.change_ms, (value) => signed(value, milliseconds(value))),
      column("Before (ms)", (row) => (row.before_layers.length ? row.before_ms : null), milliseconds),
      column("After (ms)", (row) => (row.after_layers.length ? row.after_ms : null), milliseconds),
      column("Status", (row) => row.status + (row.is_reformat ? " reformat" : "")),
      column("Tactic", (row) => changed(row.before_tactic, row.after_tactic)),
      column("Precision", (row) => changed(row.before_precision, row.after_precision)),
    ]
  : [
      column("#", (row) => row.id + 1, String),
      column("Layer", (row) => row.name),
      column("Time (ms)", (row) => row.ms, milliseconds),
      column("Share", (row) => (100 * row.ms) / data.layers_ms || 0, (value) => `${value.toFixed(1)}%`),
      column("\u00d7 floor", (row) => row.times_floor, (value) => value.toFixed(1)),
      column("FLOP/s", (row) => row.flops_per_second, withPrefix),
      column("Bytes/s", (row) => row.bytes_per_second, withPrefix),
      column("Kind", (row) => (row.is_reformat ? "reformat" : row.kind)),
      column("Precision", (row) => row.precision),
      column("Tactic", (row) => row.tactic),
    ];

function cellText({ get, format }, row) {
  const value = get(row);
  return value === null ? "" : format ? format(value) : value;
}

function figures() {
  if (isDiff) {
    const verdict = data.is_slowdown ? `slower, beyond the threshold of ${data.threshold_percent}%`
      : !data.exceeds_noise ? "within the noise" : data.change_percent < 0 ? "faster" : "slower, within the threshold";
    const change = `${signed(data.change_percent, data.change_percent.toFixed(1))}%`;
    return [
      [`${rounded(data.before_ms)} ms`, "before"],
      [`${rounded(data.after_ms)} ms`, "after"],
      [change, verdict, data.exceeds_noise ? direction(data.change_percent) : ""],
      [data.noise_percent === null ? "not known" : `${data.noise_percent.toFixed(1)}%`, "noise"],
    ];
  }
  const floor = rows.reduce((sum, row) => sum + row.floor_ms, 0);
  return [
    data.compute && [`${rounded(data.compute.median_ms)} ms`, `a whole run, the median of ${data.compute.iterations}`],
    rows.length && [`${rounded(data.layers_ms)} ms`, `in ${rows.length} layers, timed apart`],
    floor && [`${rounded(floor)} ms`, "the floor of these layers"],
  ].filter(Boolean);
}

function showHeader() {
  document.title = byId("title").textContent = isDiff ? `${data.before.origin} \u2192 ${data.after.origin}` : data.origin;
  byId("figures").append(...figures().map(([value, what, tone]) => html("div", {}, html("b", { class: tone ?? "" }, value), what)));
  const facts = isDiff ? data.differences.map((each) => [each.what, changed(each.before, each.after)]) : Object.entries(data.facts);
  byId("facts").append(...facts.map(definition));
  byId("notes").append(...(isDiff ? data.notes : data.warnings).map((note) => html("li", {}, note)));
}

function showTable() {
  const shown = columns.filter((each) => rows.some((row) => cellText(each, row) !== ""));
  const lines = rows.map((row) => {
    const cells = shown.map((each) => {
      const text = cellText(each, row);
      if (each.title === "Layer") return html("td", { class: "name", title: text }, text);
      const tone = each.title.startsWith("Change") ? row.colour : "";
      return html("td", each.format ? { class: `number ${tone}` } : { title: text }, text);
    });
    return html("tr", { "data-row": row.id }, ...cells);
  });
  const body = html("tbody", {});
  const list = (order) => order.forEach((row) => body.append(lines[row.id]));
  const heads = shown.map((each) => {
    const head = html("th", { class: each.format ? "number" : "" }, html("button", {}, each.title));
    head.addEventListener("click", () => {
      const last = head.getAttribute("aria-sort");
      const descends = last ? last === "ascending" : Boolean(each.format) && each.title !== "#";
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", descends ? "descending" : "ascending");
      const compare = each.format
        ? (a, b) => (each.get(a) ?? 0) - (each.get(b) ?? 0)
        : (a, b) => each.get(a).localeCompare(each.get(b), "en", { numeric: true });
      list([...rows].sort(descends ? (a, b) => compare(b, a) : compare));
    });
    return head;
  });
  list(rows);
  byId("layers").append(html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, ...heads)), body)));
  byId("filter").addEventListener("input", (event) => {
    for (const line of lines) line.hidden = !line.textContent.toLowerCase().includes(event.target.value.toLowerCase());
  });
}

function pick(target) {
  const row = rows[target?.dataset.row];
  for (const node of document.querySelectorAll("[data-row]")) node.classList.toggle("picked", rows[node.dataset.row] === row);
  byId("detail").hidden = !row;
  if (!row) return;
  const facts = columns.filter((each) => each.title !== "Layer").map((each) => [each.title, cellText(each, row)]);
  if (isDiff) facts.push(["Before", row.before_layers.map((i) => data.before.layers[i].name).join(" | ")]);
  byId("detail").replaceChildren(html("b", {}, row.name), html("dl", {}, ...facts.filter(([, text]) => text).map(definition)));
  const node = byId("graph").querySelector(".picked");
  const pane = byId("graph").querySelector(".scroll");
  if (node && !pane.contains(target)) {
    pane.scrollLeft += node.getBoundingClientRect().left - pane.getBoundingClientRect().left - pane.clientWidth / 2;
  }
}

/** In the order of the later side. A removed layer goes where it was in the earlier one. */
function inRunOrder() {
  if (!isDiff) return rows;
  const place = (row) => (row.after_layers.length ? row.after_layers[0] / profile.layers.length : row.before_layers[0] / data.before.layers.length);
  return [...rows].sort((a, b) => place(a) - place(b));
}

showHeader();
if (rows.length) {
  const rowOf = (i) => owners.get(i);
  byId("times").append(...timeChart(inRunOrder(), isDiff));
  byId("roofline").append(...roofline(profile, rowOf));
  byId("graph").append(...layerGraph(profile, rowOf, largest(rows.map((row) => Math.abs(row.value)))));
  showTable();
  document.querySelector("main").addEventListener("click", (event) => pick(event.target.closest("[data-row]")));
} else {
  document.querySelector("main").replaceChildren(caption("There are no times for single layers."));
}
