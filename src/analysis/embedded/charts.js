// The three pictures. Each draws rows: a layer of a profile, or a change of a diff.

/** Lets an element stand for a row: it can be picked, and has a tooltip. */
function tied(node, row) {
  node.dataset.row = row.id;
  node.append(svg("title", {}, `${row.name}\n${row.summary}`));
  return node;
}

function timeChart(rows, isDiff) {
  const [width, height, left, bottom] = [780, 290, 56, 268];
  const low = Math.min(0, smallest(rows.map((row) => row.value)));
  const high = Math.max(0, largest(rows.map((row) => row.value)));
  const x = scale(0, rows.length, left, width - 4);
  const y = scale(low, high, bottom, 10);
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Time by layer" });
  for (const value of ticks(low, high)) {
    chart.append(rule(left, y(value), width, y(value)), label(left - 6, y(value) + 4, rounded(value), "end"));
  }
  const bar = (x(1) - x(0)) * (rows.length > 200 ? 1 : 0.82);
  rows.forEach((row, i) => {
    const top = y(Math.max(row.value, 0));
    const length = Math.max(y(Math.min(row.value, 0)) - top, 0.5);
    // The whole column takes the click, since a bar may be too short to hit.
    const column = svg("rect", { class: "column", x: x(i), y: 0, width: x(1) - x(0), height: bottom });
    const shape = svg("rect", { x: x(i), y: top, width: bar, height: length, fill: paint(row.colour) });
    chart.append(tied(svg("g", {}, column, shape), row));
    if (row.floor > 0) {
      const at = y(Math.min(row.floor, high));
      chart.append(svg("line", { x1: x(i), x2: x(i) + bar, y1: at, y2: at, stroke: paint("ink"), "pointer-events": "none" }));
    }
  });
  chart.append(label(left, height - 4, "first layer"), label(width - 4, height - 4, "last layer", "end"));
  const floors = rows.some((row) => row.floor > 0) ? " The line across a bar is its floor." : "";
  const colours = [...new Set(rows.map((row) => row.colour))];
  return [chart, caption(isDiff ? "The change in milliseconds." : `Milliseconds.${floors}`, ...legend(colours))];
}

/** The roofs of the types that the products use, the highest first. */
function roofsOf(profile) {
  const roofs = new Map([["fp32", profile.ceilings.fp32]]);
  for (const layer of profile.layers.filter((each) => ["conv", "matmul", "attention"].includes(each.kind))) {
    const name = /^u?int8|^float8/.test(layer.precision) ? "int8"
      : layer.precision === "tf32" ? "tf32" : layer.precision === "float32" ? "fp32" : "fp16";
    if (![...roofs.values()].includes(profile.ceilings[name])) roofs.set(name, profile.ceilings[name]);
  }
  return [...roofs].filter(([, rate]) => rate > 0).sort((a, b) => b[1] - a[1]);
}

function roofline(profile, rowOf) {
  const points = profile.layers
    .map((layer, i) => ({ layer, row: rowOf(i), x: layer.flops / layer.bytes, y: layer.flops_per_second }))
    .filter((point) => point.x > 0 && Number.isFinite(point.x) && point.y > 0);
  const roofs = roofsOf(profile);
  const bandwidth = profile.ceilings.bytes;
  if (!points.length || !roofs.length || !(bandwidth > 0)) {
    return [caption("This profile does not say how much arithmetic and traffic its layers have. Burnish's own profiles do.")];
  }
  const [width, height, left, bottom] = [510, 290, 56, 254];
  const span = (values) => [Math.floor(Math.log10(smallest(values))), Math.log10(largest(values)) + 0.3];
  const [xLow, xHigh] = span([...points.map((point) => point.x), ...roofs.map(([, rate]) => rate / bandwidth)]);
  const [yLow, yHigh] = span([...points.map((point) => point.y), roofs[0][1], bandwidth * 10 ** xLow]);
  const x = (value) => scale(xLow, xHigh, left, width - 8)(Math.log10(value));
  const y = (value) => scale(yLow, yHigh, bottom, 6)(Math.log10(value));
  const chart = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline" });
  for (let power = xLow; power <= xHigh; ++power) {
    chart.append(rule(x(10 ** power), 6, x(10 ** power), bottom), label(x(10 ** power), bottom + 14, rounded(10 ** power), "middle"));
  }
  for (let power = yLow; power <= yHigh; ++power) {
    chart.append(rule(left, y(10 ** power), width - 8, y(10 ** power)), label(left - 6, y(10 ** power) + 4, withPrefix(10 ** power), "end"));
  }
  for (const [name, rate] of roofs) {
    const d = `M${left},${y(bandwidth * 10 ** xLow)} L${x(rate / bandwidth)},${y(rate)} H${width - 8}`;
    chart.append(svg("path", { class: "roof", d }), label(width - 10, y(rate) - 4, `${name}: ${withPrefix(rate)}`, "end"));
  }
  const longest = largest(points.map((point) => point.layer.ms));
  for (const { layer, row, ...at } of points.sort((a, b) => b.layer.ms - a.layer.ms)) {
    const r = 2.5 + 6 * Math.sqrt(layer.ms / longest);
    chart.append(tied(svg("circle", { cx: x(at.x), cy: y(at.y), r, fill: paint(row.colour), "fill-opacity": 0.65 }), row));
  }
  chart.append(label((left + width) / 2, height - 4, "operations for each byte", "middle"));
  return [chart, caption(`Operations a second. The slope is ${withPrefix(bandwidth)}B/s of memory, and a dot's area is its time.`)];
}

/** Puts each layer in the column after its last producer, and in the first free lane. */
function placeLayers(producers) {
  const places = [];
  const lanes = [];
  for (const earlier of producers) {
    const column = largest([0, ...earlier.map((i) => places[i].column + 1)]);
    lanes[column] = (lanes[column] ?? 0) + 1;
    places.push({ column, lane: lanes[column] - 1 });
  }
  return places;
}

function layerGraph(profile, rowOf, strongest) {
  const hasEdges = profile.layers.some((layer) => layer.producers.length);
  const producers = profile.layers.map((layer, i) => (hasEdges ? layer.producers : i ? [i - 1] : []));
  const places = placeLayers(producers);
  const [boxWidth, boxHeight, pitch, lanePitch, top] = [132, 40, 158, 52, 34];
  const corner = ({ column, lane }) => [2 + column * pitch, top + lane * lanePitch];
  const chart = svg("svg", {
    width: (largest(places.map((place) => place.column)) + 1) * pitch,
    height: top + (largest(places.map((place) => place.lane)) + 1) * lanePitch,
    role: "img",
    "aria-label": "Layer graph",
  });
  producers.forEach((earlier, i) => {
    for (const producer of earlier) {
      const [[x1, y1], [x2, y2]] = [corner(places[producer]), corner(places[i])];
      const [from, start, end] = [x1 + boxWidth, y1 + boxHeight / 2, y2 + boxHeight / 2];
      // An edge that skips columns runs above the boxes.
      const above = top - 6 - Math.min(places[i].column - places[producer].column, 6) * 4;
      const d = x2 - x1 > pitch
        ? `M${from},${start} C${from + 18},${start} ${from},${above} ${from + 26},${above} H${x2 - 26} C${x2},${above} ${x2 - 18},${end} ${x2},${end}`
        : `M${from},${start} C${from + 14},${start} ${x2 - 14},${end} ${x2},${end}`;
      chart.append(svg("path", { class: "edge", d, "stroke-dasharray": hasEdges ? "none" : "3 3" }));
    }
  });
  profile.layers.forEach((layer, i) => {
    const row = rowOf(i);
    const letters = [...(layer.is_reformat ? "reformat" : layer.sources[0] ?? layer.name)];
    const box = { width: boxWidth, height: boxHeight, rx: 5, fill: paint(row.colour), stroke: paint(row.colour) };
    const node = svg(
      "g", { class: "node", transform: `translate(${corner(places[i])})` },
      svg("rect", { ...box, "fill-opacity": 0.06 + 0.55 * (Math.abs(row.value) / strongest || 0) }),
      label(6, 16, letters.length > 19 ? "\u2026" + letters.slice(-18).join("") : letters.join("")),
      label(6, 32, row.summary),
    );
    chart.append(tied(node, row));
  });
  const edges = hasEdges ? "Data flows to the right." : "The file gives only the order of the layers.";
  return [html("div", { class: "scroll" }, chart), caption(`${edges} The colour grows with the figure. Click a layer for its details.`)];
}
