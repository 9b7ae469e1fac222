// Compares benchmarks with Chart.js, which is fetched only when there is something to draw.

import { byId, h, render } from "./dom.js";
import { figure } from "./format.js";
import { onThemeChange, themeColour, variable } from "./palette.js";
import { disclosure, swatch } from "./widgets.js";

const spread = (field) =>
  Object.fromEntries(["mean", "p50", "p95", "p99"].map((label) => [label, `${field}_${label}`]));
const CHARTS = [
  ["Throughput", "tokens/s", { input: "input_tokens_per_second_mean", output: "output_tokens_per_second_mean" }],
  ["Time to first token", "ms", spread("time_to_first_token")],
  ["Inter-token latency", "ms", spread("inter_token_latency")],
  ["Request latency", "s", spread("request_latency")],
];

const panel = byId("charts");
let entries = [];

/** `compared` is a list of `{benchmark, colour}`. */
export function compare(compared, drop) {
  entries = compared;
  panel.hidden = !entries.length;
  const legend = entries.map(({ benchmark, colour }) => {
    const props = { key: benchmark.id, type: "button", title: "Leave out", onclick: () => drop(benchmark) };
    return h("button", props, swatch(variable(colour)), benchmark.name);
  });
  const figures = CHARTS.map(([title, unit, fields]) =>
    h(
      "figure",
      {},
      h("figcaption", {}, title, h("span.faint", {}, ` ${unit}`)),
      h("div", {}, h("canvas", { role: "img", "aria-label": inWords(unit, fields) })),
    ),
  );
  render(panel, h("div.legend", {}, legend), figures, disclosure("The charts as figures", CHARTS.map(inFigures)));
  draw();
}

function inFigures([title, unit, fields]) {
  const headings = Object.keys(fields).map((label) => h("th.number", {}, label));
  const rows = entries.map(({ benchmark }) => {
    const cell = ([label, field]) => h("td.number", { "data-label": label }, figure(benchmark[field]));
    return h("tr", {}, h("th", { scope: "row" }, benchmark.name), Object.entries(fields).map(cell));
  });
  const head = h("thead", {}, h("tr", {}, h("th", {}), headings));
  return h("table", {}, h("caption", {}, `${title}, ${unit}`), head, h("tbody", {}, rows));
}

function inWords(unit, fields) {
  const values = (benchmark) =>
    Object.entries(fields).map(([label, field]) => `${label} ${figure(benchmark[field])} ${unit}`);
  return entries.map(({ benchmark }) => `${benchmark.name}: ${values(benchmark).join(", ")}`).join("; ");
}

async function draw() {
  if (!entries.length) return;
  await import("./chart.umd.min.js");
  Object.assign(Chart.defaults.font, { family: getComputedStyle(panel).fontFamily, size: 10 });
  panel.querySelectorAll("canvas").forEach((canvas, index) => {
    const [, unit, fields] = CHARTS[index];
    const chart = Chart.getChart(canvas) ?? new Chart(canvas, { type: "bar", options: options(unit) });
    chart.data.labels = Object.keys(fields);
    chart.data.datasets = entries.map(({ benchmark, colour }) => ({
      label: benchmark.name,
      data: Object.values(fields).map((field) => benchmark[field]),
      backgroundColor: themeColour(colour),
    }));
    chart.update();
  });
}

function options(unit) {
  const color = () => themeColour("faint");
  return {
    animation: false,
    maintainAspectRatio: false,
    interaction: { mode: "index", intersect: false },
    datasets: { bar: { borderRadius: 2, maxBarThickness: 28 } },
    scales: {
      x: { ticks: { color, autoSkip: false, maxRotation: 0 }, grid: { display: false }, border: { display: false } },
      y: { ticks: { color, maxTicksLimit: 5 }, grid: { color: () => themeColour("line") }, border: { display: false } },
    },
    plugins: {
      legend: { display: false },
      tooltip: { callbacks: { label: ({ dataset, raw }) => `${figure(raw)} ${unit} · ${dataset.label}` } },
    },
  };
}

onThemeChange(draw);
