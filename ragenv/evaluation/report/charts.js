"use strict";
// Elements and charts. Every string becomes a text node, so nothing that is shown can be markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(3).filter((child) => child !== false && child != null && child !== ""));
  return node;
}
const el = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const colour = (index) => `var(--c${index % 6})`;
const percent = (value) => `${(100 * value).toFixed(1)}%`;
const key = (label, tint) => el("span", { class: "key soft", style: `--colour:${tint}` }, label);

function number(value) {
  const size = Math.abs(value);
  return size && size < 0.001 ? value.toExponential(0) : String(+value.toPrecision(3));
}

function ticks(low, high, count) {
  const rough = (high - low) / count, unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 2.5, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / step), last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

// A series has points [step, value], or [step, value, low, high] for a band. A level is [label, value].
function lineChart(title, series, { wide = false, share = false, levels = [], legend = [] } = {}) {
  series = series.filter((each) => each.points?.length);
  if (!series.length) return null;
  const readout = el("span", { class: "soft" }), plot = el("div");
  const show = share ? percent : number, points = series.flatMap((each) => each.points);
  const values = points.map((point) => point[1]), last = Math.max(1, ...points.map((point) => point[0]));
  const low = Math.min(0, ...values), high = Math.max(...values);
  const ys = share ? ticks(0, 1, 4) : ticks(low, high > low ? high : low + 1, 3);
  const read = (step) => {
    const near = series[0].points.reduce((a, b) => (Math.abs(b[0] - step) <= Math.abs(a[0] - step) ? b : a));
    readout.textContent = `${show(near[1])} at ${near[0]}`;
  };

  function draw(width) {
    const height = wide ? Math.min(310, 0.7 * width) : 124, left = 42, right = width - 8, bottom = height - 18;
    const x = (step) => left + ((right - left) * step) / last;
    const y = (value) => bottom - ((bottom - 8) * (value - ys[0])) / (ys.at(-1) - ys[0]);
    const path = (rows, column) => rows.map((row) => `${x(row[0])},${y(row[column])}`).join(" ");
    const rule = (value, more) => svg("line", { x1: left, x2: right, y1: y(value), y2: y(value), ...more });
    let free = Infinity; // Labels of levels that lie close together move left.
    plot.replaceChildren(svg("svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title,
        onpointermove: (event) => read(((event.offsetX - left) / (right - left)) * last) },
      ys.map((value) => [rule(value, { stroke: "var(--line)" }),
        svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, share ? `${100 * value}%` : number(value))]),
      ticks(0, last, wide ? 5 : 3).filter((step) => step <= last && Number.isInteger(step)).map((step) =>
        svg("text", { x: x(step), y: height - 3, "text-anchor": step === last ? "end" : "middle" }, String(step))),
      [...levels].sort((a, b) => a[1] - b[1]).map(([label, value]) => {
        const crowded = free - y(value) < 14;
        free = y(value);
        return [rule(value, { stroke: "var(--soft)", "stroke-dasharray": "3 4" }),
          svg("text", { x: right - 90 * crowded, y: y(value) + (value > 0.95 ? 13 : -4), "text-anchor": "end" },
            `${label} ${Math.round(100 * value)}%`)];
      }),
      series.map(({ points: rows, tint, faint }) => [
        rows[0].length > 2 && svg("polygon", { points: `${path(rows, 2)} ${path([...rows].reverse(), 3)}`, fill: tint, opacity: 0.15 }),
        svg("polyline", { points: path(rows, 1), fill: "none", stroke: tint, opacity: faint ? 0.4 : 1,
          "stroke-width": faint ? 1.2 : 1.8, "stroke-linejoin": "round" }),
        rows.length < 25 && !faint ? rows.map((row) => svg("circle", { cx: x(row[0]), cy: y(row[1]), r: 2.6, fill: tint })) : null,
      ])));
  }

  read(last);
  let drawn = 0;
  new ResizeObserver(() => requestAnimationFrame(() => {
    if (plot.clientWidth !== drawn) draw((drawn = plot.clientWidth));
  })).observe(plot);
  return el("div", { class: `card chart${wide ? " wide" : ""}` },
    el("header", {}, el("h3", {}, title), readout), plot, legend.length > 0 && el("div", { class: "row" }, legend));
}

function intervalBars(rows) {
  return el("div", { class: "bars" }, rows.map(([label, { success, ci_low, ci_high }, tint]) => [
    el("span", {}, label),
    el("div", { class: "track", style: `--colour:${tint}` }, el("i", { style: `width:${100 * success}%` }),
      el("u", { style: `left:${100 * ci_low}%;width:${100 * (ci_high - ci_low)}%` })),
    el("span", {}, percent(success)),
  ]));
}

function shares(parts, show) {
  parts = parts.filter(([, size]) => size > 0);
  return el("div", { class: "stack", style: "gap:6px;margin-top:10px" },
    el("div", { class: "track" }, parts.map(([, size, tint]) => el("i", { style: `flex:${size} 0 0;--colour:${tint}` }))),
    el("div", { class: "row" }, parts.map(([label, size, tint]) => key(`${label} ${show(size)}`, tint))));
}
