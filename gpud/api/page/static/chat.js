// A conversation with one model, streamed. It lives only in this tab.

import { request, streamed } from "./api.js";
import { byId, h, render } from "./dom.js";
import { figure, plural } from "./format.js";
import { empty, note, offer } from "./widgets.js";

const [choice, transcript, form, input] = ["chat-model", "transcript", "chat-form", "message"].map(byId);
let turns = [];
let answering = null;
let frame = 0;

export function offerChat({ models }) {
  // A model that is healing stays on offer: a conversation must not pass to another one unnoticed.
  const usable = (model) => model.backend !== "experts" && (model.ready_replicas > 0 || model.name === choice.value);
  offer(
    choice,
    models.filter(usable).map((model) => model.name),
  );
  draw();
}

async function ask(question) {
  const history = turns
    .filter((turn) => turn.content)
    .flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.content },
    ]);
  const messages = [...history, { role: "user", content: question }];
  const body = JSON.stringify({ model: choice.value, messages, stream: true, stream_options: { include_usage: true } });
  const turn = { question, reasoning: "", content: "", began: performance.now() };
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
    else turn.error = error.message;
  }
  answering = null;
  draw();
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
  turn.tokens = usage?.completion_tokens ?? turn.tokens;
}

function draw() {
  frame = 0;
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 24;
  const hint = choice.value ? "Ask something. The conversation stays in this tab." : "No model can answer yet.";
  render(transcript, turns.length ? turns.map(exchange) : empty(hint));
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
  transcript.ariaBusy = String(Boolean(answering));
  render(byId("send"), answering ? "Stop" : "Send");
  byId("send").disabled = input.disabled = !choice.value && !answering;
  byId("chat-clear").hidden = !turns.length;
}

function exchange(turn) {
  const { question, reasoning, content, error, began, first, last, tokens } = turn;
  const facts = [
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
  if (input.value.trim()) ask(input.value);
  input.value = "";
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
