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
const NEWEST = { page: 1, per_page: 8, sort_by: "-created_at", search: "" };
const query = { ...NEWEST };
/** By id: `{benchmark, colour}`. Whatever the table shows, it follows the newest results until a box is ticked. */
const compared = new Map();
let chosen = false;
let listing = null;

const fieldOf = (sort) => sort.replace(/^-/, "");
const hasResults = (benchmark) => benchmark.request_successful > 0;
const isActive = (benchmark) => ["pending", "queued", "running"].includes(benchmark.state);

export const benchmarkPoll = new Poll(async (signal) => {
  const reply = await list(query, signal);
  const last = lastPage(reply.pagination.total, query.per_page);
  if (query.page > last) {
    query.page = last;
    return 0;
  }
  const wanted = await (chosen ? stillThere : newestResults)(reply.items, signal);
  signal.throwIfAborted();
  listing = reply;
  for (const id of compared.keys()) if (!wanted.some((benchmark) => benchmark.id === id)) compared.delete(id);
  for (const benchmark of wanted) {
    if (compared.has(benchmark.id)) compared.get(benchmark.id).benchmark = benchmark;
    else tick(benchmark);
  }
  draw();
  return [...listing.items, ...wanted].some(isActive) ? 2 : 30;
});

const list = (query, signal) => get("api/v1/benchmarks", query, signal);

async function newestResults(listed, signal) {
  const showsNewest = Object.keys(NEWEST).every((key) => query[key] === NEWEST[key]);
  const newest = showsNewest ? listed : (await list(NEWEST, signal)).items;
  return newest.filter(hasResults).slice(0, FIRST_COMPARED).reverse();
}

/** The compared benchmarks as they are now, less those that were deleted. */
async function stillThere(listed, signal) {
  async function refresh({ benchmark }) {
    const isSame = (item) => item.id === benchmark.id;
    if (listed.some(isSame)) return listed.find(isSame);
    const { items, pagination } = await list({ search: benchmark.name }, signal);
    const sawAll = items.length === pagination.total;
    return items.find(isSame) ?? (sawAll ? null : benchmark);
  }
  return (await Promise.all([...compared.values()].map(refresh))).filter(Boolean);
}

function ask(changes) {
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
  chosen = true;
  tick(benchmark);
  draw();
  benchmarkPoll.restart(); // a step that is under way would undo this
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
    h("th", { scope: "row" }, h("label", {}, box, name), note(benchmark.description), note(setup(benchmark))),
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
