// Stored benchmarks, a sorted page at a time. The ticked ones are compared in charts.

import { get } from "./api.js";
import { compare } from "./charts.js";
import { byId, h, render } from "./dom.js";
import { count, figure, percent } from "./format.js";
import { series, variable } from "./palette.js";
import { Poll } from "./poll.js";
import { badge, bar, code, empty, lastPage, note, pager, table, toneOf } from "./widgets.js";

const MOST_COMPARED = 8;
const FIRST_COMPARED = 3;
/** The heading, its unit and the sort that puts the best first. */
const RESULTS = [
  ["Requests", "per s", "-requests_per_second_mean"],
  ["Output", "tokens/s", "-output_tokens_per_second_mean"],
  ["First token", "p50, ms", "time_to_first_token_p50"],
  ["Inter-token", "p50, ms", "inter_token_latency_p50"],
];

const search = byId("benchmark-search");
const query = { page: 1, per_page: 8, sort_by: "-created_at", search: "" };
/** By id: `{benchmark, colour}`. It outlives paging and searching, and follows the newest results until it is touched. */
const compared = new Map();
let touched = false;
let listing = null;

const fieldOf = (sort) => sort.replace(/^-/, "");
const hasResults = (benchmark) => benchmark.request_successful > 0;
const isActive = (benchmark) => ["pending", "queued", "running"].includes(benchmark.state);

export const benchmarkPoll = new Poll(async (signal) => {
  const reply = await get("api/v1/benchmarks", query, signal);
  const last = lastPage(reply.pagination.total, query.per_page);
  if (query.page > last) {
    query.page = last;
    return 0;
  }
  listing = reply;
  if (!touched) {
    compared.clear();
    listing.items.filter(hasResults).slice(0, FIRST_COMPARED).reverse().forEach(tick);
  }
  for (const benchmark of listing.items)
    if (compared.has(benchmark.id)) compared.get(benchmark.id).benchmark = benchmark;
  draw();
  return listing.items.some(isActive) ? 2 : 30;
});

function ask(changes) {
  touched ||= compared.size > 0;
  Object.assign(query, { page: 1 }, changes);
  benchmarkPoll.restart();
}

search.oninput = () => ask({ search: search.value.trim() });

function tick(benchmark) {
  if (compared.delete(benchmark.id)) return;
  const taken = [...compared.values()].map(({ colour }) => colour);
  const colours = Array.from({ length: MOST_COMPARED }, (_, index) => series(index));
  compared.set(benchmark.id, { benchmark, colour: colours.find((colour) => !taken.includes(colour)) });
}

function onTick(benchmark) {
  touched = true;
  tick(benchmark);
  draw();
}

function draw() {
  const { items, pagination } = listing;
  const headings = [heading("th", "Name", "", "name"), heading("th", "State", "", "state")];
  headings.push(...RESULTS.map((result) => heading("th.number", ...result)));
  const nothing = query.search
    ? "No benchmark matches."
    : ["No benchmark yet. ", code("gpud bench run"), " makes one."];
  search.hidden = pagination.total <= query.per_page && !search.value && document.activeElement !== search;
  render(
    byId("benchmark-list"),
    items.length ? table(headings, items.map(row)) : empty(nothing),
    pager(pagination, (page) => ask({ page })),
  );
  compare([...compared.values()], onTick);
}

/** A click sorts, a second one reverses, and a third goes back to the newest first. */
function heading(selector, label, unit, sort) {
  const reversed = sort.startsWith("-") ? fieldOf(sort) : `-${sort}`;
  const next = { [sort]: reversed, [reversed]: "-created_at" }[query.sort_by];
  const order = next && (query.sort_by.startsWith("-") ? "descending" : "ascending");
  const button = h("button", { type: "button", onclick: () => ask({ sort_by: next ?? sort }) }, label);
  return h(selector, { "aria-sort": order }, button, note(unit));
}

function row(benchmark) {
  const { id, name, state, progress, request_errored: errors } = benchmark;
  const entry = compared.get(id);
  const box = h("input", {
    type: "checkbox",
    checked: Boolean(entry),
    disabled: !entry && (!hasResults(benchmark) || compared.size === MOST_COMPARED),
    onchange: () => onTick(benchmark),
    "--colour": entry && variable(entry.colour),
  });
  return h(
    "tr",
    { key: id },
    h("th", { scope: "row", title: benchmark.description }, h("label", {}, box, name), note(setup(benchmark))),
    h(
      "td.state",
      {},
      badge(state, state === "running" ? "busy" : toneOf(state)),
      state === "running" && [
        h("span.faint", {}, ` ${percent(progress)}`),
        bar("progressbar", `Running ${name}`, progress),
      ],
      errors > 0 && h("div.problem", {}, `${count(errors)} of ${count(benchmark.request_total)} failed`),
      note(benchmark.state_message),
    ),
    RESULTS.map(([label, unit, sort]) =>
      h("td.number", { "data-label": `${label} ${unit}` }, figure(benchmark[fieldOf(sort)])),
    ),
  );
}

function setup({ model, dataset, input_tokens, output_tokens, request_rate, max_concurrency, gpu_summary }) {
  const facts = [
    model,
    dataset === "random" ? `${count(input_tokens)} in, ${count(output_tokens)} out` : dataset,
    request_rate && `${figure(request_rate)}/s`,
    max_concurrency && `${count(max_concurrency)} at once`,
    gpu_summary,
  ];
  return facts.filter(Boolean).join(" · ");
}
