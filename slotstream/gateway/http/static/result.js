// One request's card: provisional text first, replaced by segments as they become final.

import { byId, clock, fromTemplate, languageName, tint } from "./elements.js";

export class Result {
  #card = fromTemplate("result");
  #aborter = new AbortController();
  #drafts = new Map();
  #segments = [];
  #began = performance.now();
  #model = "";
  #kind;

  /** `kind` is "recording", "image" or "live". */
  constructor(name, kind, file) {
    this.#kind = this.#card.dataset.kind = kind;
    this.part(".name").textContent = name;
    this.part(".cancel").onclick = () => {
      this.#end("cancelled", "cancelled");
      this.#aborter.abort();
    };
    this.part(".copy").onclick = () =>
      navigator.clipboard.writeText(this.#segments.join(kind === "image" ? "\n" : "").trim());
    if (file) {
      // The server reads more formats than a browser does.
      const preview = this.part(kind === "image" ? ".picture" : "audio");
      preview.onload = preview.onloadedmetadata = () => (preview.hidden = false);
      preview.src = URL.createObjectURL(file);
    }
    byId("results").prepend(this.#card);
  }

  get signal() {
    return this.#aborter.signal;
  }

  part(selector) {
    return this.#card.querySelector(selector);
  }

  add(event) {
    const window = `${event.window}/${event.channel}`;
    switch (event.type) {
      case "started":
        this.#model = event.model;
        tint(this.#card, event.request_id);
        this.part(".facts").textContent =
          `${event.model} · ${this.#kind === "live" ? "listening" : "decoding"}`;
        break;
      case "delta":
        this.#drafts.set(window, (this.#drafts.get(window) ?? "") + event.text);
        break;
      case "retract":
        this.#drafts.delete(window);
        break;
      case "segment":
        this.#drafts.delete(window);
        this.#addSegment(event);
        break;
      case "done":
        this.#finish(event);
        break;
      case "error":
        this.fail(event.error.message);
    }
    this.#showDrafts();
  }

  /** Does nothing once the request has ended. */
  fail(message) {
    if (this.#card.dataset.state !== "running") return;
    this.#note("error", message);
    this.#end("failed", "failed");
  }

  #addSegment({ start, text }) {
    this.#segments.push(text);
    const line = fromTemplate("line");
    const [time, words] = line.children;
    time.textContent = clock(start);
    time.disabled = this.#kind !== "recording";
    time.onclick = () => Object.assign(this.part("audio"), { currentTime: start }).play();
    words.textContent = text.trim();
    this.#following(() => this.part(".final").append(line));
  }

  #showDrafts() {
    const inOrder = [...this.#drafts].sort(([a], [b]) => parseInt(a) - parseInt(b));
    const draft = this.part(".draft");
    this.#following(() => {
      draft.lastElementChild.textContent = inOrder.map(([, text]) => text.trim()).join(" ");
      draft.hidden = this.#card.dataset.state !== "running";
    });
  }

  /** Keeps the newest text in view, unless the reader has scrolled up. */
  #following(change) {
    const text = this.part(".text");
    const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 24;
    change();
    if (atEnd) text.scrollTop = text.scrollHeight;
  }

  #finish({ language, duration, warnings }) {
    for (const warning of warnings) this.#note("warning", warning);
    if (!this.#segments.length) this.#note("note", "No speech was heard.");
    const took = `${((performance.now() - this.#began) / 1000).toFixed(1)} s`;
    const time = { image: took, live: clock(duration), recording: `${clock(duration)} in ${took}` };
    const facts = [this.#model, language && languageName(language), time[this.#kind]];
    this.#end("done", facts.filter(Boolean).join(" · "));
  }

  #note(className, textContent) {
    const note = Object.assign(document.createElement("p"), { className, textContent });
    this.part(".notes").append(note);
  }

  #end(state, facts) {
    this.#card.dataset.state = state;
    this.part(".facts").textContent = facts;
    this.part(".cancel").hidden = this.part(".draft").hidden = this.part(".level").hidden = true;
    this.part(".copy").hidden = !this.#segments.length || !navigator.clipboard;
  }
}
