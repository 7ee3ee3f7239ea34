// Wires the page's controls to the server.

import { refreshCache, watchCache } from "./cache.js";
import { byId, sleep } from "./elements.js";
import { listen } from "./microphone.js";
import { Options } from "./options.js";
import { queueUpload } from "./queue.js";
import { Result } from "./result.js";
import { upload } from "./server.js";
import { refreshStatus } from "./status.js";

const LOST = "The connection ended before the text did. Try again once the page says Ready.";
// Systems do not give every photograph a type.
const IMAGE_NAME = /\.(heic|heif|avif|tiff?|webp|jfif)$/i;
const STATUS_MS = 2000;

const options = new Options();
let stopListening = null;

async function connect() {
  const models = await refreshStatus();
  if (models) options.offer(models);
  showMicrophone();
}

async function watchStatus() {
  await connect();
  for (;;) {
    await sleep(STATUS_MS);
    if (!document.hidden) await connect();
  }
}

async function isImage(file) {
  if (file.type.startsWith("image/") || IMAGE_NAME.test(file.name)) return true;
  if (/^(audio|video)\//.test(file.type)) return false;
  return createImageBitmap(file).then(Boolean, () => false);
}

async function sendAll(files) {
  for (const file of [...files]) {
    const kind = (await isImage(file)) ? "image" : "recording";
    send(file, kind, options.read(kind));
  }
}

function send(file, kind, chosen) {
  const result = Result.create(file.name, kind, chosen, file);
  allowRunningAgain(result);
  const [path, fields] =
    kind === "image"
      ? ["v1/images/captions", { ...chosen, stream: true }]
      : ["page/transcribe", { ...chosen, word_timestamps: true }];
  const work = () => upload(path, file, fields, result.signal, (event) => result.add(event));
  queueUpload(() => result.signal.aborted || run(result, work));
  return result;
}

function allowRunningAgain(result) {
  result.allowRunningAgain(
    (kind, chosen) => options.copy(kind, chosen),
    (...request) => send(...request).part(".name").focus(),
  );
}

function run(result, work) {
  result.begin();
  return work().then(
    () => result.fail(LOST),
    (error) => result.fail(error.message),
  );
}

async function toggleMicrophone() {
  if (stopListening) return stopListening.abort();
  const chosen = options.read("live");
  const result = Result.create("Microphone", "live", chosen);
  stopListening = new AbortController();
  showMicrophone();
  await run(result, () => listen(result, chosen, stopListening.signal));
  stopListening = null;
  showMicrophone();
}

function showMicrophone() {
  const listening = Boolean(stopListening);
  byId("microphone").disabled = !listening && !options.speechModel?.abilities.includes("live");
  byId("microphone").setAttribute("aria-pressed", listening);
  byId("microphone").lastElementChild.textContent = listening ? "Stop" : "Speak";
}

byId("new").append(options.element);
byId("new").onchange = showMicrophone;
byId("choose").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  sendAll(target.files);
  target.value = "";
};
byId("microphone").onclick = toggleMicrophone;
byId("key").onchange = () => Promise.all([connect(), refreshCache()]);

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  sendAll(event.dataTransfer.files);
};
document.onpaste = (event) => sendAll(event.clipboardData.files);

watchStatus();
watchCache();
Result.restore().forEach(allowRunningAgain);
