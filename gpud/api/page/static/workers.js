// Workers with their memory, a page at a time, and those in trouble first.

import { byId, h, render } from "./dom.js";
import { count, memory, moment, sum } from "./format.js";
import { variable, workerColours } from "./palette.js";
import { badge, bar, code, disclosure, empty, lastPage, note, pager, swatch, table, toneOf } from "./widgets.js";

const PAGE_SIZE = 10;
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
const filter = byId("worker-filter");
let workers = [];
let page = 1;

export function showWorkers(overview) {
  workers = overview.workers;
  draw();
}

function turn(to) {
  page = to;
  draw();
}

filter.oninput = () => turn(1);

function draw() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = workers.filter((worker) => matches(worker, words));
  found.sort((a, b) => urgency(b) - urgency(a) || byName(a.name, b.name));
  const colours = workerColours(workers);
  page = Math.min(page, lastPage(found.length, PAGE_SIZE));
  const rows = found.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map((w) => row(w, variable(colours.get(w.name))));
  const nothing = workers.length
    ? "No worker matches."
    : ["No worker has joined. ", code("gpud serve --join URL"), " on a machine adds one."];
  filter.hidden = workers.length <= PAGE_SIZE && !filter.value && document.activeElement !== filter;
  render(
    byId("worker-list"),
    workers.length > PAGE_SIZE && fleet(new Set(found)),
    rows.length ? table(["Name", "State", "Memory", h("th.number", {}, "Experts")], rows) : empty(nothing),
    pager({ page, per_page: PAGE_SIZE, total: found.length }, turn),
  );
}

const labels = (worker) => Object.entries(worker.labels).map(([name, value]) => `${name}=${value}`);
const isLost = (worker) => toneOf(worker.state) === "bad";
/** Nothing is known of what a silent worker holds. */
const isSilent = (worker) => isLost(worker) || worker.devices.some((device) => device.state === "unknown");
const hasFailed = (device) => device.state === "failed";
const usable = (worker) => worker.devices.filter((device) => !hasFailed(device));
const ailing = (worker) => worker.experts.failed > 0 || worker.devices.some(hasFailed);

function matches(worker, words) {
  const texts = [worker.name, worker.state, worker.cluster, worker.address, ...labels(worker)];
  const text = [...texts, ...worker.devices.map((device) => device.product)].join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function urgency(worker) {
  if (isLost(worker)) return 3;
  if (ailing(worker)) return 2;
  return worker.state === "ready" ? 0 : 1;
}

/** A square for each worker. The filter reaches the same ones from the keyboard. */
function fleet(found) {
  const squares = workers.map((worker) =>
    h("i", {
      title: `${worker.name}: ${worker.state}`,
      class: found.has(worker) ? null : "aside",
      "data-name": worker.name,
      "data-tone": urgency(worker) === 2 ? "warn" : toneOf(worker.state),
    }),
  );
  const onclick = ({ target }) => {
    filter.value = target.dataset.name ?? "";
    turn(1);
  };
  return h("div.fleet", { key: "fleet", "aria-hidden": "true", onclick }, squares);
}

function row(worker, colour) {
  const lost = isLost(worker);
  const { loaded, loading, failed } = isSilent(worker) ? {} : worker.experts;
  const facts = [worker.cluster !== "default" && worker.cluster, ...labels(worker)].filter(Boolean);
  return h(
    "tr",
    { key: worker.name, class: lost ? "lost" : null, "--colour": colour },
    h(
      "th",
      { scope: "row" },
      swatch(),
      h("span.name", {}, worker.name),
      note(`${worker.address} · gpud ${worker.version}`),
      note(facts.join(" · ")),
    ),
    h(
      "td.state",
      {},
      badge(worker.state),
      lost && worker.heartbeat_at && h("span.faint", {}, ` last beat ${moment(worker.heartbeat_at)}`),
      note(worker.state_message),
    ),
    h("td.wide", {}, h("div.devices", {}, devices(worker)), eachDevice(worker)),
    h(
      "td.number.experts",
      {},
      count(loaded),
      note(loading > 0 && `${count(loading)} loading`),
      failed > 0 && h("div.problem", {}, `${count(failed)} failed`),
    ),
  );
}

/** Devices of one product share a line, with a bar for each. */
function devices(worker) {
  const failed = worker.devices.filter(hasFailed);
  return [
    [...Map.groupBy(usable(worker), (device) => device.product).values()].map((alike) => line(worker, alike)),
    failed.map((device) => h("div.problem", {}, `${device.name} failed: ${device.state_message}`)),
  ];
}

function memoryOf(worker, devices) {
  const used = isSilent(worker) ? null : sum(devices, (device) => device.used_bytes);
  const budget = sum(devices, (device) => device.budget_bytes);
  return memory(used, budget);
}

function eachDevice(worker) {
  const ready = usable(worker);
  const sharesALine = new Set(ready.map((device) => device.product)).size < ready.length;
  const notes = ready.map((device) => note(`${device.name}: ${memoryOf(worker, [device])}`));
  return sharesALine && disclosure("Each device", notes);
}

function line(worker, alike) {
  const [{ name, product }] = alike;
  const title = h("span", {}, alike.length > 1 ? `${alike.length} ×` : name, " ", h("span.faint", {}, product));
  const bars = alike.map((device) => {
    const share = isSilent(worker) ? 0 : device.used_bytes / device.budget_bytes;
    return bar("meter", `${worker.name}/${device.name}: ${memoryOf(worker, [device])}`, share);
  });
  return [h("div.caption", {}, title, h("span", {}, memoryOf(worker, alike))), h("div.bars", {}, bars)];
}
