// The map of one model's experts, coloured by worker or by traffic. Red is only for loss.

import { changes } from "./api.js";
import { byId, h, render } from "./dom.js";
import { count, figure, plural, sum } from "./format.js";
import { Grid } from "./grid.js";
import { onThemeChange, variable, workerColours } from "./palette.js";
import { Poll } from "./poll.js";
import { offer, swatch } from "./widgets.js";

const MOST_IN_LEGEND = 16;
const MOST_PLANES = 4;
const HEAT_RANGE = 4;
const KEYS = {
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  Home: [0, -Infinity],
  End: [0, Infinity],
  PageUp: [-Infinity, 0],
  PageDown: [Infinity, 0],
};

const [canvas, choice] = [byId("map"), byId("map-model")];
const changedMap = changes();
let colours = new Map();
let wantedCopies = new Map();
let map = null;
let grid = null;
let mode = "Worker";
let singled = null;
let cursor = null;

export const mapPoll = new Poll(async (signal) => {
  const name = choice.value;
  if (!name) return 60;
  const reply = await changedMap(`api/v1/models/${encodeURIComponent(name)}/map`, signal).catch((error) => {
    if (error.status !== 404) throw error; // just removed, as the next overview will say
  });
  if (reply?.layers.length) {
    map = { name, ...unpack(reply) };
    draw();
  }
  return 3;
});

export function offerMaps({ models, workers }) {
  const before = choice.value;
  colours = workerColours(workers);
  wantedCopies = new Map(models.map((model) => [model.name, model.expert_copies]));
  offer(
    choice,
    models.filter((model) => model.expert_layers.length).map((model) => model.name),
  );
  byId("experts").hidden = !choice.value;
  if (choice.value !== before) return choose();
  mapPoll.wake();
  draw();
}

function choose() {
  cursor = singled = null;
  mapPoll.restart();
}

const isLoaded = (copy) => copy.state === "loaded";
const isLost = (copy) => copy.state === "lost" || copy.state === "failed";

function unpack({ layers, tokens, copies }) {
  const columns = tokens.length / layers.length;
  const means = layers.map((_, row) => sum(tokens.slice(row * columns, (row + 1) * columns), Number) / columns);
  const experts = tokens.map((tokens, n) => ({
    tokens,
    share: tokens / (means[Math.floor(n / columns)] || 1),
    copies: [],
  }));
  for (const copy of copies) {
    const members = copy.edges.flatMap((start, n) => (n % 2 ? [] : experts.slice(start, copy.edges[n + 1])));
    for (const expert of members) expert.copies.push(copy);
  }
  const shown = experts.flatMap((expert) => expert.copies);
  const held = new Map([...Map.groupBy(shown, (copy) => copy.worker)].map(([worker, own]) => [worker, own.length]));
  // The largest holders come first, which keeps each of them in one plane as far as possible.
  for (const expert of experts) expert.copies.sort((a, b) => held.get(b.worker) - held.get(a.worker));
  // A model that is stopped, not placed yet or loading for the first time has lost nothing.
  const isMissing = (own) => (own.length ? own.some(isLost) && !own.some(isLoaded) : copies.length > 0);
  for (const expert of experts) expert.missing = isMissing(expert.copies);
  const lost = shown.filter(isLost).length;
  const loading = shown.filter((copy) => copy.state === "loading").length;
  const unknown = shown.filter((copy) => copy.state === "unknown").length;
  const missing = experts.filter((expert) => expert.missing).length;
  return { layers, columns, experts, held, missing, lost, loading, unknown };
}

/** From 0 to 1, by the logarithm of the expert's share of its layer's tokens. An even share is in the middle. */
const heat = (share) => Math.min(Math.max(0.5 + Math.log(share) / Math.log(HEAT_RANGE) / 2, 0), 1);

/** By worker, a plane shows one copy of each expert. The last one shows all the rest, as stripes. */
const planes = () => (mode === "Worker" ? Math.min(wantedCopies.get(map.name) ?? 1, MOST_PLANES) : 1);

function look(number, plane) {
  const { copies: all, missing, tokens, share } = map.experts[number];
  const copies = all.slice(plane, plane < planes() - 1 ? plane + 1 : undefined);
  if (missing) return { stripes: [["loss", 1]], crossed: true };
  const calm = map.lost || map.missing ? 0.5 : 1;
  const stripe = (copy) => {
    if (isLost(copy)) return ["loss", 1];
    if (mode === "Traffic") return tokens ? ["heat", 0.12 + 0.88 * heat(share) ** 1.5] : ["track", 1];
    if (singled && copy.worker !== singled) return ["track", 1];
    return [colours.get(copy.worker) ?? "faint", isLoaded(copy) ? calm : 0.2];
  };
  return { stripes: copies.length ? copies.map(stripe) : [["track", 1]] };
}

function draw() {
  if (!map) return;
  if (!map.held.has(singled)) singled = null;
  grid = new Grid(canvas, map.layers, map.columns, planes());
  grid.paint(look);
  render(
    byId("map-modes"),
    ["Worker", "Traffic"].map((name) => toggle(name, mode === name, () => (mode = name), name)),
  );
  render(byId("map-legend"), losses(), mode === "Worker" ? workerLegend() : heatLegend());
  point(cursor);
}

function toggle(key, pressed, change, ...content) {
  const onclick = () => {
    change();
    draw();
  };
  return h("button", { key, type: "button", "aria-pressed": String(pressed), onclick }, content);
}

function losses() {
  const copies = (number, state) => `${count(number)} ${number === 1 ? "copy" : "copies"} ${state}`;
  const red = [
    map.missing && `${plural(map.missing, "expert")} with no live copy`,
    map.lost && copies(map.lost, "lost or failed"),
  ];
  return [
    red.some(Boolean) && h("span.problem", {}, swatch(variable("loss")), red.filter(Boolean).join(", ")),
    map.loading > 0 && h("span.faint", {}, copies(map.loading, "loading (pale)")),
    map.unknown > 0 && h("span.faint", {}, copies(map.unknown, "not reported yet (pale)")),
  ];
}

function workerLegend() {
  const entries = [...map.held]
    .sort(([, a], [, b]) => b - a)
    .slice(0, MOST_IN_LEGEND)
    .map(([name, copies]) => {
      const content = [swatch(variable(colours.get(name))), name, h("span.faint", {}, ` ${count(copies)}`)];
      return toggle(name, singled === name, () => (singled = singled === name ? null : name), content);
    });
  const rest = map.held.size - entries.length;
  return [entries, rest > 0 && h("span.faint", {}, `and ${plural(rest, "more worker")}`)];
}

function heatLegend() {
  const scale = [`${1 / HEAT_RANGE}×`, h("i.ramp", {}), `${HEAT_RANGE}×`];
  return h("span.faint", {}, scale, " an even share of the layer's tokens, since the controller started");
}

function point(number) {
  const expert = map.experts[number];
  cursor = expert ? number : null;
  const frame = ([x, y, width, height]) => h("i", { "--x": x, "--y": y, "--width": width, "--height": height });
  render(byId("map-cursor"), expert && grid.places(number).map((place) => frame(place.map((pixels) => `${pixels}px`))));
  if (!expert) {
    const shape = `${plural(map.layers.length, "layer")} × ${plural(map.columns, "expert")}`;
    return render(byId("map-readout"), shape, planes() > 1 && ", drawn once for each copy");
  }
  const places = expert.copies.map(({ worker, device, state }) => `${worker}/${device} ${state}`);
  render(
    byId("map-readout"),
    h("b", {}, `Layer ${map.layers[Math.floor(number / map.columns)]}, expert ${number % map.columns}`),
    ` · ${places.join(", ") || "no copy"} · ${plural(expert.tokens, "token")}`,
    expert.tokens > 0 && ` (${figure(expert.share)}× even)`,
  );
}

choice.onchange = choose;
canvas.onpointermove = canvas.onpointerdown = (event) => map && point(grid.at(event));
canvas.onpointerleave = (event) => map && event.pointerType === "mouse" && point(null);
canvas.onblur = () => map && point(null);
canvas.onfocus = () => map && point(cursor ?? 0);
canvas.onkeydown = (event) => {
  if (!map || !KEYS[event.key] || event.altKey || event.metaKey) return;
  event.preventDefault();
  point(grid.moved(cursor ?? 0, ...KEYS[event.key]));
};
new ResizeObserver(draw).observe(byId("map-cursor")); // as wide as the canvas, but drawing does not resize it
onThemeChange(draw);
