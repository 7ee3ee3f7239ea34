// Whatever comes from a file, a person or a model enters the page as textContent, never as HTML.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

const HUES = [232, 162, 24, 322, 198, 275, 96, 352];
const hues = new Map();
let nextHue = 0;

/** A request has one colour: on its result, in the list and on its slots. */
export function tint(element, requestId) {
  if (!hues.has(requestId)) hues.set(requestId, HUES[nextHue++ % HUES.length]);
  if (hues.size > 2000) hues.delete(hues.keys().next().value);
  element.style.setProperty("--hue", hues.get(requestId));
}

export function clock(seconds) {
  const [h, m, s] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const two = (number) => String(number).padStart(2, "0");
  return h ? `${h}:${two(m)}:${two(s)}` : `${m}:${two(s)}`;
}

const languageNames = new Intl.DisplayNames(["en"], { type: "language" });

export const languageName = (code) => languageNames.of(code);

/** Leaves the same text alone, or a screen reader would announce it again. */
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
