// Hands a result over: to the clipboard, or as a file.

import { convert } from "./server.js";

const UNFINISHED = {
  finish_reason: "unknown",
  warnings: ["the request ended early, so this is only the beginning of the text"],
  language: "",
  language_probability: null,
};

const plainText = ({ segments }) => segments.map(({ text }) => text).join("").trim();

export async function copy(record) {
  const text = plainText(record);
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copyByCommand(text);
  }
}

/** A page on plain HTTP has no `navigator.clipboard`, unless it is on localhost. */
function copyByCommand(text) {
  const focused = document.activeElement;
  const field = Object.assign(document.createElement("textarea"), { value: text, readOnly: true });
  field.className = "offscreen";
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  if (!copied) throw new Error("The browser refused. Select the text and copy it by hand.");
}

/** `format` is the file's extension. Text needs no server, so it can be saved when that is gone. */
export async function save(record, format) {
  const file =
    format === "txt"
      ? new Blob([`${plainText(record)}\n`], { type: "text/plain" })
      : await convert("page/export", transcript(record), { format, name: record.name });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: fileName(record, format) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function transcript(record) {
  const { segments, model, request_id } = record;
  const done = record.done ?? { ...UNFINISHED, duration: segments.at(-1).end };
  const whole = { text: plainText(record), segments, model, request_id, ...done };
  return new Blob([JSON.stringify(whole)]);
}

function fileName({ name, options, done }, format) {
  const stem = name.replace(/(?<=.)\.\w{1,5}$/, "");
  return [stem, options.target_language, !done && "partial", format].filter(Boolean).join(".");
}
