// Wires the page's controls to the server.

import { refreshCache, watchCache } from "./cache.js";
import { byId, languageName } from "./elements.js";
import { listen } from "./microphone.js";
import { Result } from "./result.js";
import { call, upload } from "./server.js";

const LOST = "the connection ended before the text did";
// Systems do not give every photograph a type.
const IMAGE_NAME = /\.(heic|heif|avif|tiff?|webp|jfif)$/i;

let models = [];
let stopListening = null;

async function connect() {
  let [state, message] = ["ready", "Ready"];
  try {
    const { data } = await (await call("v1/models")).json();
    showModels(data.filter((model) => model.id === model.root));
    if (!(await fetch("readyz")).ok) [state, message] = ["waiting", "Warming up"];
  } catch (error) {
    [state, message] = ["failed", error.status === 401 ? "Needs a valid key" : "No connection"];
  }
  byId("status").dataset.state = state;
  byId("status").textContent = message;
}

function showModels(served) {
  if (JSON.stringify(served) === JSON.stringify(models)) return;
  models = served;
  for (const kind of ["speech", "vision"]) {
    const names = models.filter((model) => model.kind === kind).map((model) => model.id);
    byId(`${kind}-model`).replaceChildren(...names.map((name) => new Option(name, name)));
    byId(`${kind}-model`).disabled = !names.length;
  }
  byId("prompt").disabled = byId("vision-model").disabled;
  showAbilities();
}

const speechModel = () => models.find((model) => model.id === byId("speech-model").value);

function languageOptions(codes, prefix = "") {
  const choices = codes.map((code) => new Option(prefix + languageName(code), code));
  return choices.sort((a, b) => a.text.localeCompare(b.text));
}

function showAbilities() {
  const { languages = [], abilities = [] } = speechModel() ?? {};
  const detect = abilities.includes("detect_language") ? [new Option("Detect", "")] : [];
  byId("language").replaceChildren(...detect, ...languageOptions(languages));
  byId("language").disabled = byId("language").length < 2;
  showTasks();
  showMicrophone();
}

// Models translate from English or into it, and never between two other languages.
function showTasks() {
  const [source, chosen] = [byId("language").value, byId("task").value];
  const offered = (code) => code !== source && (code === "en" || ["", "en"].includes(source));
  const targets = (speechModel()?.target_languages ?? []).filter(offered);
  byId("task").replaceChildren(new Option("Transcribe", ""), ...languageOptions(targets, "Into "));
  byId("task").value = targets.includes(chosen) ? chosen : "";
  byId("task").disabled = !targets.length;
}

const speechOptions = () => ({
  model: byId("speech-model").value,
  language: byId("language").value,
  target_language: byId("task").value,
});

async function isImage(file) {
  if (file.type.startsWith("image/") || IMAGE_NAME.test(file.name)) return true;
  if (/^(audio|video)\//.test(file.type)) return false;
  return createImageBitmap(file).then(Boolean, () => false);
}

async function send(file) {
  const image = await isImage(file);
  const result = new Result(file.name, image ? "image" : "recording", file);
  const caption = { model: byId("vision-model").value, prompt: byId("prompt").value, stream: true };
  const [path, fields] = image
    ? ["v1/images/captions", caption]
    : ["page/transcribe", speechOptions()];
  await upload(path, file, fields, result.signal, (event) => result.add(event)).then(
    () => result.fail(LOST),
    (error) => result.fail(error.message),
  );
}

async function toggleMicrophone() {
  if (stopListening) return stopListening.abort();
  const result = new Result("Microphone", "live");
  stopListening = new AbortController();
  showMicrophone();
  await listen(result, speechOptions(), stopListening.signal).then(
    () => result.fail(LOST),
    (error) => result.fail(error.message),
  );
  stopListening = null;
  showMicrophone();
}

function showMicrophone() {
  const listening = Boolean(stopListening);
  byId("microphone").disabled = !listening && !speechModel()?.abilities.includes("live");
  byId("microphone").setAttribute("aria-pressed", listening);
  byId("microphone").lastElementChild.textContent = listening ? "Stop" : "Speak";
}

byId("choose").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  [...target.files].forEach(send);
  target.value = "";
};
byId("microphone").onclick = toggleMicrophone;
byId("speech-model").onchange = showAbilities;
byId("language").onchange = showTasks;
byId("key").onchange = () => Promise.all([connect(), refreshCache()]);

document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  [...event.dataTransfer.files].forEach(send);
};
document.onpaste = (event) => [...event.clipboardData.files].forEach(send);

connect();
setInterval(() => document.hidden || connect(), 3000);
watchCache();
