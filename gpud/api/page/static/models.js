// Each model, with its load progress and its instances.

import { byId, h, render } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { badge, bar, code, empty, note, table, toneOf } from "./widgets.js";

const MOST_INSTANCES = 4;

export function showModels({ models, instances }) {
  const byModel = Map.groupBy(instances, (instance) => instance.model);
  const rows = models.map((model) => row(model, byModel.get(model.name) ?? []));
  render(
    byId("model-list"),
    rows.length
      ? table(["Name", "State", "Instances", h("th.number", {}, "Experts")], rows)
      : empty("No model is deployed. ", code("gpud deploy SOURCE"), " adds one."),
  );
}

function row(model, instances) {
  const { name, state, progress } = model;
  const loading = state === "loading" || (state === "degraded" && progress < 1);
  const facts = [model.backend, model.cluster !== "default" && model.cluster];
  if (model.expert_copies > 1) facts.push(`${model.expert_copies} copies of each expert`);
  return h(
    "tr",
    { key: name },
    h("th", { scope: "row", title: model.source }, name, note(facts.filter(Boolean).join(" · "))),
    h(
      "td.state",
      {},
      badge(state),
      loading && [h("span.faint", {}, ` ${percent(progress)}`), bar("progressbar", `Loading ${name}`, progress)],
      note(model.state_message),
    ),
    h("td.wide", {}, seats(instances)),
    h("td.number.experts", {}, model.expert_layers.length ? count(model.experts.loaded) : "–"),
  );
}

function seats(instances) {
  const running = (instance) => instance.state === "running";
  const shown = instances.toSorted((a, b) => running(a) - running(b)).slice(0, MOST_INSTANCES);
  const rest = instances.length - shown.length;
  return [shown.map(seat), note(rest > 0 && `and ${count(rest)} more`), !shown.length && h("span.faint", {}, "–")];
}

function seat(instance) {
  const place = [instance.worker ?? "not placed", instance.device].filter(Boolean).join("/");
  const facts = [
    instance.state !== "running" && instance.state,
    instance.max_context && `context ${count(instance.max_context)}`,
    instance.restart_count && plural(instance.restart_count, "restart"),
  ];
  return h(
    "div",
    { key: instance.id, title: `${instance.name}: ${instance.state_message || instance.state}` },
    badge(place, toneOf(instance.state)),
    h(
      "span.faint",
      {},
      facts.filter(Boolean).map((fact) => ` · ${fact}`),
    ),
  );
}
