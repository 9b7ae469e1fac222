// The small parts that several panels show.

import { h, render } from "./dom.js";
import { count } from "./format.js";

const TONES = {
  good: ["ready", "completed", "loaded", "running"],
  busy: ["pending", "queued", "loading", "starting", "draining"],
  warn: ["degraded", "paused"],
  bad: ["not_ready", "unreachable", "error", "failed", "lost", "down"],
};

/** A model that has stopped serving can be `pending` or `loading`, like a new one. It must not look like one. */
export const stateOf = (record) => (record.outage ? "down" : record.state);
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
export const badge = (state, tone = toneOf(state)) => h("span.badge", { "data-tone": tone }, state);
export const note = (text) => text && h("div.note", {}, text);
export const empty = (...words) => h("p.empty", {}, words);
export const code = (text) => h("code", {}, text);
export const swatch = (colour) => h("i.swatch", { "--colour": colour });

/** Facts that are too many to show at all times. Unlike a tooltip, it opens by touch and by keyboard. */
export const disclosure = (label, ...content) => h("details.more", { key: "more" }, h("summary", {}, label), content);

export function bar(role, label, share) {
  const value = Math.floor(100 * Math.min(share || 0, 1));
  return h("div.bar", { role, "aria-label": label, "aria-valuenow": value, "--share": `${value}%` });
}

/** A heading is a string or a `th`. */
export function table(headings, rows) {
  const cells = headings.map((heading) => (heading.tag ? heading : h("th", {}, heading)));
  return h("div.scroll", { key: "table" }, h("table", {}, h("thead", {}, h("tr", {}, cells)), h("tbody", {}, rows)));
}

export const lastPage = (total, size) => Math.max(Math.ceil(total / size), 1);

export function pager({ page, per_page: size, total }, turn) {
  // A button that is `disabled` would drop the focus.
  const button = (label, to) => {
    const exists = to >= 1 && to <= lastPage(total, size);
    return h("button", { type: "button", "aria-disabled": String(!exists), onclick: () => exists && turn(to) }, label);
  };
  const range = `${count((page - 1) * size + 1)}–${count(Math.min(page * size, total))} of ${count(total)}`;
  const parts = [h("span", {}, range), button("Previous", page - 1), button("Next", page + 1)];
  return total > size && h("div.pager", { key: "pager" }, parts);
}

/** The choice stays for as long as it is offered. */
export function offer(select, names) {
  render(
    select,
    names.map((name) => h("option", { key: name, value: name }, name)),
  );
  select.hidden = !names.length;
}
