// Requests and tokens: the newest day first, and within a day whoever used most.

import { get } from "./api.js";
import { byId, h, render } from "./dom.js";
import { count } from "./format.js";
import { Poll } from "./poll.js";
import { empty, note, pager, table } from "./widgets.js";

const COUNTS = [
  ["Requests", "requests"],
  ["Input tokens", "input_tokens"],
  ["Output tokens", "output_tokens"],
];
const DAYS = 30;
const DAY_MS = 24 * 60 * 60 * 1000;

const query = { page: 1, per_page: 8, sort_by: "-day,-total_tokens" };

export const usagePoll = new Poll(async (signal) => {
  const since = new Date(Date.now() - DAYS * DAY_MS).toISOString().slice(0, "YYYY-MM-DD".length);
  const { items, pagination } = await get("api/v1/usage", { ...query, since }, signal);
  if (!items.length && query.page > 1) {
    query.page = 1;
    return 0;
  }
  const headings = ["Key", "Model", ...COUNTS.map(([heading]) => h("th.number", {}, heading))];
  render(
    byId("usage-list"),
    items.length ? [table(headings, items.map(row)), pager(pagination, turn)] : empty(`No request in ${DAYS} days.`),
  );
  return 10;
});

function turn(page) {
  query.page = page;
  usagePoll.restart();
}

function row(usage) {
  return h(
    "tr",
    { key: `${usage.day} ${usage.key} ${usage.model}` },
    h("th", { scope: "row" }, h("span.name", {}, usage.key), note(usage.day)),
    h("td.wide", {}, usage.model),
    COUNTS.map(([heading, field]) => h("td.number", { "data-label": heading }, count(usage[field]))),
  );
}
