// Calls to the server that sent this page. Each failure says its cause, and what to do.

import { byId } from "./elements.js";

const PATIENCE_SECONDS = 5;
const ADVICE = {
  409: "Run it again if it is still wanted.",
  413: "Send a smaller file, or ask for the limit to be raised.",
  500: "The server's log says more.",
  502: "Check that the server behind the proxy is running.",
  503: "Try again once the page says Ready.",
  504: "Try again, or send a shorter file.",
};
// An error in the middle of a stream has a code, and no status.
const STATUSES = {
  invalid_api_key: 401,
  evicted: 409,
  internal_error: 500,
  unavailable: 503,
  timeout: 504,
};

/** `label` names it in two or three words. */
export class Problem extends Error {
  constructor(label, message, status) {
    super(message);
    Object.assign(this, { label, status });
  }
}

export const unreachable = () =>
  new Problem(
    "No connection",
    `There is no connection to ${location.host}. ` +
      "Check the network, and that the server is running.",
  );

const stalled = () =>
  new Problem(
    "Not answering",
    `The server has not answered for ${PATIENCE_SECONDS} s. ` +
      "It may be overloaded or stuck: wait, or look at its log.",
  );

export function refusal({ message, code }, status = STATUSES[code]) {
  if (status === 401) {
    const cause = key() ? "The server does not know this key." : "This server needs a key.";
    const advice = "Enter a valid one at the top of the page.";
    return new Problem("Needs a valid key", `${cause} ${advice}`, status);
  }
  const advice = /try again/.test(message) ? "" : (ADVICE[status] ?? "");
  return new Problem("Refused", `${sentence(message)} ${advice}`.trim(), status);
}

/** The server's messages begin in lower case, some with a model's name, which must stay so. */
const sentence = (message) =>
  message.replace(/^(the|a|an|no|this|cannot|without) /, capitalised).replace(/\.?$/, ".");

const capitalised = (word) => word[0].toUpperCase() + word.slice(1);

export function key() {
  const typed = byId("key").value.trim();
  const [odd] = typed.match(/[^ -~]/u) ?? [];
  if (!odd) return typed;
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  throw new Problem(
    "Check the key",
    `The key contains ${odd} (U+${code}), which no key has. ` +
      "Editors and chat programs add them: type it again, or paste it from plain text.",
  );
}

async function call(path, options) {
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = `the server answered ${response.status}`;
  throw refusal(body?.error ?? { message }, response.status);
}

function lost(error) {
  throw error.name === "TimeoutError" ? stalled() : unreachable();
}

/** Returns the JSON of a call that a healthy server answers at once. */
export async function ask(path, method = "GET") {
  const signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
  return (await call(path, { method, signal })).json().catch(lost);
}

async function post(path, file, fields, signal) {
  // Or else `fetch` would report a file that it cannot read as a failure of the network.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    const cause = "The file cannot be read: it is a folder, or has been moved or changed.";
    throw new Problem("Unreadable", `${cause} Choose it again.`);
  });
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  body.append("file", file);
  return call(path, { method: "POST", body, signal });
}

/** Uploads a file, and returns the file that the server makes of it. */
export async function convert(path, file, fields = {}) {
  const patience = AbortSignal.timeout(60_000 + file.size / 100); // 100 kB a second
  return (await post(path, file, fields, patience)).blob().catch(lost);
}

/** Uploads a file, and passes on each event of the answer. */
export async function upload(path, file, fields, signal, onEvent) {
  const response = await post(path, file, fields, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unread = "";
  for (let part = await read(); !part.done; part = await read()) {
    const frames = (unread + part.value).split("\n\n");
    unread = frames.pop();
    for (const frame of frames) {
      if (frame.startsWith("data: ")) onEvent(JSON.parse(frame.slice("data: ".length)));
    }
  }
}
