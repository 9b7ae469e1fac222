// The pool in five figures.

import { byId, h, render } from "./dom.js";
import { count, memory, plural, sum } from "./format.js";
import { stateOf, toneOf } from "./widgets.js";

const inState = (records, ...states) => records.filter((record) => states.includes(record.state));
const inTone = (records, tone) => records.filter((record) => toneOf(stateOf(record)) === tone);

/** A few words for the tab's title, or none. */
export function troubleOf({ workers, models }) {
  const down = models.filter((model) => model.outage);
  if (down.length) return `${plural(down.length, "model")} down`;
  const [lost, failed] = [inTone(workers, "bad").length, inTone(models, "bad").length];
  return lost ? `${plural(lost, "worker")} lost` : failed ? `${plural(failed, "model")} in error` : "";
}

export function showSummary({ workers, models, instances }) {
  const living = workers.filter((worker) => toneOf(worker.state) !== "bad");
  const devices = inState(
    living.flatMap((worker) => worker.devices),
    "ready",
  );
  const [loaded, loading, failed] = ["loaded", "loading", "failed"].map((state) =>
    sum(models, (model) => model.experts[state]),
  );
  const arriving = [loading && `${count(loading)} loading`, failed && `${count(failed)} failed`].filter(Boolean);
  const used = memory(
    sum(devices, (device) => device.used_bytes),
    sum(devices, (device) => device.budget_bytes),
  );
  render(
    byId("summary"),
    tally("Workers ready", workers, "ready"),
    tally("Models serving", models, "ready", "degraded"),
    tally("Instances running", instances, "running"),
    entry(
      "Expert copies",
      count(loaded),
      arriving.map((words) => ` · ${words}`),
      failed && "bad",
    ),
    entry("Memory in use", ...used.split(/ (?=\/)/)),
  );
}

function tally(label, records, ...states) {
  const tone = ["bad", "warn", "busy"].find((tone) => inTone(records, tone).length);
  return entry(label, count(inState(records, ...states).length), `/ ${count(records.length)}`, tone);
}

function entry(label, value, rest, tone) {
  return h("div", {}, h("dt", {}, label), h("dd", {}, h("b", { "data-tone": tone || null }, value), " ", rest));
}
