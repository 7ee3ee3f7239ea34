// Calls to the server that sent this page.

export const key = () => document.getElementById("key").value.trim();

export async function call(path, options = {}) {
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `the server answered ${response.status}`);
  throw Object.assign(error, { status: response.status });
}

/** Uploads a file, and passes on each event of the answer. */
export async function upload(path, file, fields, signal, onEvent) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  body.append("file", file);
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const frames = (unread + part.value).split("\n\n");
    unread = frames.pop();
    for (const frame of frames) {
      if (frame.startsWith("data: ")) onEvent(JSON.parse(frame.slice("data: ".length)));
    }
  }
}
