// The newest events, followed by long polling.

import { get } from "./api.js";
import { byId, h, render } from "./dom.js";
import { moment } from "./format.js";
import { Poll } from "./poll.js";
import { badge, note, toneOf } from "./widgets.js";

const KEPT = 100;
const WAIT_SECONDS = 25;
const PRUNED = 410;

export function eventPoll(onNews) {
  let events = [];
  let position = null;
  return new Poll(async (signal) => {
    // Whatever interrupts this step, the next one starts from the newest events and not from a backlog.
    const after = position;
    position = null;
    const query = after === null ? { last: KEPT } : { after, wait: WAIT_SECONDS, limit: KEPT };
    const reply = await get("api/v1/events", query, signal).catch((error) => {
      if (error.status !== PRUNED) throw error;
    });
    if (!reply) return 0;
    const { items, last_id } = reply;
    if (after === null || items.length < KEPT) position = last_id;
    events = withOutages([...(after === null ? [] : events), ...items]).slice(-KEPT);
    render(
      byId("event-list"),
      events.length ? events.toReversed().map(row) : h("li.empty", {}, "Nothing has happened yet."),
    );
    if (items.length) onNews(items);
    return 0;
  });
}

/** A model that waits or loads after it has served is down. Its events say so only by their order. */
function withOutages(events) {
  const served = new Set();
  return events.map((event) => {
    if (event.type !== "model.state") return event;
    const serves = event.state === "ready" || event.state === "degraded";
    if (serves || event.outage) served.add(event.subject);
    if (event.state === "stopped") served.delete(event.subject);
    return { ...event, outage: !serves && served.has(event.subject) };
  });
}

function row({ id, created_at, type, name, state, message, outage }) {
  const [kind, verb] = type.split(".");
  return h(
    "li",
    { key: id },
    h("time.faint", { datetime: created_at }, moment(created_at)),
    h("span", {}, h("span.faint", {}, kind), " ", name),
    verb === "state" ? badge(state, outage ? "bad" : toneOf(state)) : badge(verb ?? "", "idle"),
    note(message),
  );
}
