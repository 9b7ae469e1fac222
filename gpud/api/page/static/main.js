// Asks for the token if there is need, and keeps the panels fed while the tab is visible.

import { changes, get, NO_ANSWER, Refusal, token } from "./api.js";
import { benchmarkPoll } from "./benchmarks.js";
import { offerChat } from "./chat.js";
import { byId, render } from "./dom.js";
import { eventPoll } from "./events.js";
import { mapPoll, offerMaps } from "./experts.js";
import { moment } from "./format.js";
import { showModels } from "./models.js";
import { Poll } from "./poll.js";
import { showSummary, troubleOf } from "./summary.js";
import { usagePoll } from "./usage.js";
import { badge } from "./widgets.js";
import { showWorkers } from "./workers.js";

const LONGEST_TOKEN = 4096;
const HEADERS_TOO_LARGE = 431;

const changedOverview = changes();
let guard = null;
let heardAt = null;
let trouble = "";

const overviewPoll = new Poll(async (signal) => {
  guard ??= await get("static/guard.json", {}, signal);
  if (guard.guarded && !token.get()) throw new Refusal(401, "");
  const overview = await changedOverview("api/v1/overview", signal);
  heardAt = Date.now();
  byId("pool").hidden = false;
  if (overview) {
    render(byId("version"), overview.version);
    trouble = troubleOf(overview);
    for (const show of [showSummary, showModels, showWorkers, offerMaps, offerChat]) show(overview);
  }
  return 2;
});

const newsPoll = eventPoll((events) => {
  overviewPoll.wake();
  if (events.some((event) => event.type.startsWith("benchmark."))) benchmarkPoll.wake();
});

// These run only while the overview arrives, so a daemon that is down, or refuses the token, gets one request at a time.
const followers = [newsPoll, mapPoll, usagePoll, benchmarkPoll];
let following = false;

function follow(wanted) {
  if (wanted !== following) for (const poll of followers) wanted ? poll.start() : poll.stop();
  following = wanted;
}

function showConnection() {
  const failure = overviewPoll.failure ?? followers.find((poll) => poll.failure)?.failure;
  const cause = failure instanceof Refusal ? failure.message : NO_ANSWER;
  const since = overviewPoll.failure && heardAt ? `; as of ${moment(heardAt)}` : "";
  render(byId("connection"), failure ? badge(cause + since, "bad") : badge("live", "good"));
  byId("sign-out").hidden = !token.get(); // also when nothing answers, for the token may be the cause
  byId("pool").classList.toggle("stale", Boolean(overviewPoll.failure));
  document.title = [overviewPoll.failure ? "no answer" : trouble, "gpud"].filter(Boolean).join(" · ");
}

function askForToken(refusal) {
  token.forget();
  overviewPoll.stop();
  render(byId("connection"));
  render(byId("refusal"), refusal);
  byId("pool").hidden = byId("sign-out").hidden = true;
  byId("sign-in").hidden = false;
  byId("token").focus();
}

function resume() {
  if (document.hidden) {
    overviewPoll.stop();
    follow(false);
    document.title = "gpud"; // a verdict would go out of date
  } else if (byId("sign-in").hidden) {
    overviewPoll.start();
  }
}

overviewPoll.addEventListener("outcome", () => {
  const { failure } = overviewPoll;
  follow(!failure);
  if (failure) guard = null; // the daemon may come back with other settings
  if (failure?.status === 401) askForToken(failure.message);
  else if (failure?.status === 403 && token.get()) askForToken(`${failure.message}; this page needs the admin token`);
  else if (failure?.status === HEADERS_TOO_LARGE && token.get()) askForToken("that is too long to be a token");
  else showConnection();
});

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const given = byId("token").value.trim();
  byId("token").value = "";
  if (given.length > LONGEST_TOKEN) return askForToken("that is too long to be a token");
  if (!/^[!-~]+$/.test(given)) return askForToken("a token is one word of ASCII characters");
  token.set(given);
  byId("sign-in").hidden = true;
  resume();
};

byId("sign-out").onclick = () => {
  token.forget();
  location.reload();
};

document.addEventListener("visibilitychange", resume);
resume();
