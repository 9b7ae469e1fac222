// A conversation with one model, streamed. It lives only in this tab.

import { request, streamed } from "./api.js";
import { byId, h, render } from "./dom.js";
import { figure, plural } from "./format.js";
import { empty, note } from "./widgets.js";

const [choice, transcript, form, input, send] = ["chat-model", "transcript", "chat-form", "message", "send"].map(byId);
let models = [];
let contexts = new Map();
let chosen = null;
let turns = [];
let answering = null;
let frame = 0;

export function offerChat(overview) {
  models = overview.models.filter((model) => model.backend !== "experts");
  contexts = new Map(overview.instances.map((instance) => [instance.model, instance.max_context]));
  draw();
}

const canAnswer = (model) => model.ready_replicas > 0;
const isChosen = (model) => model.id === chosen.id; // a new model under the same name is another model
const isRemoved = () => chosen !== null && !models.some(isChosen);

/** The chosen model stays on offer while it heals. */
function drawChoice() {
  // A conversation, even an unsent one, passes to another model only by the user's choice.
  const begun = turns.length > 0 || input.value !== "";
  if (!chosen || (isRemoved() && !begun)) chosen = models.find(canAnswer) ?? null;
  const offered = chosen ? models.filter((model) => canAnswer(model) || isChosen(model)) : [];
  const option = (model) => h("option", { key: model.id, value: model.name }, model.name);
  const removed = isRemoved() && h("option", { key: "removed", value: "", disabled: true }, "Choose a model");
  render(choice, removed, offered.map(option));
  const value = chosen && !removed ? chosen.name : "";
  if (choice.value !== value) choice.value = value;
  choice.hidden = !offered.length;
  const remedy = offered.length ? "Choose another model to go on." : "No other model can answer yet.";
  render(byId("chat-notice"), removed && `${chosen.name} was removed. ${remedy}`);
}

async function ask(question) {
  const history = turns
    .filter((turn) => turn.content)
    .flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.content },
    ]);
  const messages = [...history, { role: "user", content: question }];
  const body = JSON.stringify({ model: chosen.name, messages, stream: true, stream_options: { include_usage: true } });
  const turn = { model: chosen.name, question, reasoning: "", content: "", began: performance.now() };
  const { signal } = (answering = new AbortController());
  turns.push(turn);
  draw();
  transcript.scrollTop = transcript.scrollHeight;
  try {
    const headers = { "Content-Type": "application/json" };
    for await (const chunk of streamed(
      await request("v1/chat/completions", { method: "POST", headers, body, signal }),
    )) {
      take(turn, chunk);
      frame ||= requestAnimationFrame(draw); // a model can write faster than a browser lays text out
    }
  } catch (error) {
    if (signal.aborted) turn.finish = "stopped";
    else turn.error = explain(error, history.length > 0);
  }
  answering = null;
  if (turn.error && !turn.content && !input.value) input.value = question;
  draw();
  if (turn.error) transcript.scrollTop = transcript.scrollHeight;
}

const FULL = "The conversation has filled the model's context. Press Clear to start a new one.";

/** Engines word it differently, but each says "context" of a prompt that is too long. */
function explain({ status, message }, hasHistory) {
  if (status !== 400 || !/context/i.test(message)) return message;
  const advice = hasHistory ? FULL : "This message is too long for the model's context. Shorten it.";
  return `${advice} (${message})`;
}

function take(turn, { error, choices, usage }) {
  if (error) throw new Error(error.message ?? error);
  const { delta, finish_reason } = choices?.[0] ?? {};
  if (delta?.content || delta?.reasoning_content) {
    turn.last = performance.now();
    turn.first ??= turn.last;
    turn.reasoning += delta.reasoning_content ?? "";
    turn.content += delta.content ?? "";
  }
  if (finish_reason === "length") turn.finish = "cut off at the length limit";
  if (turn.finish && usage?.total_tokens >= (contexts.get(turn.model) ?? Infinity)) turn.error = FULL;
  turn.tokens = usage?.completion_tokens ?? turn.tokens;
}

function draw() {
  frame = 0;
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 24;
  drawChoice();
  const hint = chosen ? "Ask something. The conversation stays in this tab." : "No model can answer yet.";
  render(transcript, turns.length ? turns.map(exchange) : empty(hint));
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
  transcript.ariaBusy = String(Boolean(answering));
  render(send, answering ? "Stop" : "Send");
  send.disabled = input.disabled = !chosen;
  send.ariaDisabled = String(isRemoved() && !answering);
  byId("chat-clear").hidden = !turns.length;
}

function exchange(turn) {
  const { question, reasoning, content, error, began, first, last, tokens } = turn;
  const facts = [
    turns.some((other) => other.model !== turn.model) && turn.model,
    first && `first token in ${figure(first - began)} ms`,
    tokens && plural(tokens, "token"),
    tokens > 1 && last > first && `${figure((1000 * (tokens - 1)) / (last - first))} tokens/s`,
    turn.finish,
  ];
  return h(
    "article",
    {},
    h("p.question", {}, question),
    reasoning && h("details", { open: !content }, h("summary", {}, "Reasoning"), h("p", {}, reasoning)),
    h("p.answer", {}, content),
    error && h("p.problem", {}, error),
    note(facts.filter(Boolean).join(" · ")),
  );
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  if (isRemoved()) return choice.focus();
  const question = input.value;
  input.value = "";
  if (question.trim()) ask(question);
};

// Send turns into Stop, and back. A second press in a row must not reach the other one.
send.onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
  const byKeyboard = event.detail === 0;
  if (byKeyboard) input.focus();
};

choice.onchange = () => {
  chosen = models.find((model) => model.name === choice.value);
  draw();
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) form.requestSubmit();
};

byId("chat-clear").onclick = () => {
  answering?.abort();
  turns = [];
  draw();
  input.focus();
};
