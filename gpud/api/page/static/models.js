// Each model, with its load progress and its instances.

import { byId, h, render } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { badge, bar, code, disclosure, empty, note, stateOf, table, toneOf } from "./widgets.js";

const MOST_INSTANCES = 4;
const EXAMPLE = "gpud deploy ibm-granite/granite-3.1-1b-a400m-instruct";

export function showModels({ models, instances }) {
  const byModel = Map.groupBy(instances, (instance) => instance.model);
  const rows = models.map((model) => row(model, byModel.get(model.name) ?? []));
  render(
    byId("model-list"),
    rows.length
      ? table(["Name", "State", "Instances", h("th.number", {}, "Experts")], rows)
      : empty("No model is deployed. To try a small one (2.7 GB), run ", code(EXAMPLE)),
  );
}

function row(model, instances) {
  const { name, progress } = model;
  const state = stateOf(model);
  const loading = state === "loading" || (["degraded", "down"].includes(state) && progress > 0 && progress < 1);
  const facts = [model.backend, model.cluster !== "default" && model.cluster];
  if (model.aliases.length) facts.push(`also named ${model.aliases.join(", ")}`);
  if (model.expert_copies > 1) facts.push(`${model.expert_copies} copies of each expert`);
  return h(
    "tr",
    { key: name, class: toneOf(state) === "bad" ? "lost" : null },
    h("th", { scope: "row" }, h("span.name", {}, name), note(facts.filter(Boolean).join(" · ")), note(model.source)),
    h(
      "td.state",
      {},
      badge(state),
      loading && [h("span.faint", {}, ` ${percent(progress)}`), bar("progressbar", `Loading ${name}`, progress)],
      note(model.state_message),
    ),
    h("td.wide", {}, instanceList(model, instances)),
    h("td.number.experts", {}, model.expert_layers.length && state !== "unknown" ? count(model.experts.loaded) : "–"),
  );
}

function instanceList(model, instances) {
  const running = (instance) => instance.state === "running";
  const lines = instances.toSorted((a, b) => running(a) - running(b)).map((instance) => line(model, instance));
  if (!lines.length) return h("span.faint", {}, "–");
  const rest = lines.slice(MOST_INSTANCES);
  return [lines.slice(0, MOST_INSTANCES), rest.length > 0 && disclosure(`and ${count(rest.length)} more`, rest)];
}

function line(model, instance) {
  const place = [instance.worker ?? "not placed", instance.device].filter(Boolean).join("/");
  const facts = [
    instance.name,
    instance.state !== "running" && instance.state,
    instance.max_context && `context ${count(instance.max_context)}`,
    instance.restart_count && plural(instance.restart_count, "restart"),
  ];
  return h(
    "div",
    { key: instance.id },
    badge(place, toneOf(instance.state)),
    h(
      "span.faint",
      {},
      facts.filter(Boolean).map((fact) => ` · ${fact}`),
    ),
    note(!model.state_message.includes(instance.state_message) && instance.state_message),
  );
}
