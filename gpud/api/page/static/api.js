// Calls to the daemon. Paths are relative, so the page also works under a proxy's prefix.

const TOKEN = "gpud-token";
const TIMEOUT_SECONDS = 10;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  set: (value) => sessionStorage.setItem(TOKEN, value),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Stands for the browser's own words, such as "Failed to fetch". */
const failWith = (message) => (cause) => {
  throw new Error(message, { cause });
};

export const NO_ANSWER = "no answer from the daemon";
const BROKE_OFF = "the answer broke off";

export async function request(path, { headers, ...options }) {
  const authorization = token.get() && { Authorization: `Bearer ${token.get()}` };
  const settings = { cache: "no-store", headers: { ...authorization, ...headers }, ...options };
  const response = await fetch(path, settings).catch(failWith(NO_ANSWER));
  if (response.status < 400) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Refusal(response.status, body?.error?.message ?? `${NO_ANSWER} (HTTP ${response.status})`);
}

// A frozen daemon must not look live.
const limited = (signal, wait) => AbortSignal.any([signal, AbortSignal.timeout(1000 * (wait + TIMEOUT_SECONDS))]);

export async function get(path, query, signal) {
  const url = `${path}?${new URLSearchParams(query)}`;
  return (await request(url, { signal: limited(signal, query.wait ?? 0) })).json();
}

/** Makes a function that gets a path, and gives null if the reply is the same as its last one. */
export function changes() {
  let last = {};
  return async (path, signal) => {
    const headers = last.path === path && last.tag ? { "If-None-Match": last.tag } : {};
    const response = await request(path, { headers, signal: limited(signal, 0) });
    const text = await response.text();
    last = { path, tag: response.headers.get("ETag") };
    return response.status === 304 ? null : JSON.parse(text);
  };
}

/** The JSON of each server-sent event, up to `[DONE]`. */
export async function* streamed(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const chunk = await reader.read().catch(failWith(BROKE_OFF));
    if (chunk.done) throw new Error(BROKE_OFF);
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
