// The line beside a result's name: its model, its languages, and how far it has come.

import { clock, languageName } from "./elements.js";

const inWords = new Intl.ListFormat("en");

export const heardSeconds = ({ segments }) => segments.at(-1)?.end ?? 0;

/** `total` is the recording's length in seconds, if that is known. */
export function facts(record, total) {
  return [record.model, languages(record), progress(record, total)].filter(Boolean).join(" · ");
}

function languages({ segments, done, options }) {
  const spoken = new Set([done?.language, ...segments.map(({ language }) => language)]);
  const codes = [...spoken].filter(Boolean);
  const names = inWords.format(codes.map(languageName));
  const target = options.target_language;
  if (!names || !target || codes.join() === target) return names;
  return `translated from ${names} into ${languageName(target)}`;
}

function progress(record, total) {
  const { kind, state, done, took } = record;
  if (state === "done") {
    const time = `${took.toFixed(1)} s`;
    const length = clock(done.duration);
    return { image: time, live: length, recording: `${length} in ${time}` }[kind];
  }
  if (state !== "running") return state;
  if (kind !== "recording") return kind === "live" ? "listening" : "decoding";
  const heard = heardSeconds(record);
  // A header may state too little.
  return `${clock(heard)} ${total && heard < total + 1 ? `of ${clock(total)}` : "so far"}`;
}
