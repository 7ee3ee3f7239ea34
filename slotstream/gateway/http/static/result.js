// One request's card. Its record holds all that is needed to show it again after a reload.

import { byId, fromTemplate, say, sleep, tint } from "./elements.js";
import { copy, save } from "./export.js";
import { facts, heardSeconds } from "./facts.js";
import { forget, keep, kept } from "./history.js";
import { queueThumbnail } from "./queue.js";
import { refusal } from "./server.js";
import { makeThumbnail, showThumbnail } from "./thumbnail.js";
import { Transcript } from "./transcript.js";

const UNFINISHED = ["waiting", "sending", "running"];
const RELOADED = "The page was reloaded before this had finished. Run it again for the whole text.";
const NO_FILE = "The reload closed the file. Open it again to play it or to run it.";
const NO_RECORDING = "Speech from the microphone is not recorded, so it cannot be played.";
const NO_ROOM = "The browser has no room to keep this over a reload. Save it, or remove others.";

let lastId = 0;

export class Result {
  #card = fromTemplate("result");
  #transcript = new Transcript((selector) => this.part(selector));
  #aborter = new AbortController();
  #record;
  #file;
  #began;
  #statedSeconds;
  #leaving = false;

  /** `kind` is "recording", "image" or "live". */
  static create(name, kind, options, file) {
    const record = { id: lastId + 1, name, size: file?.size, kind, options, segments: [] };
    return new Result({ ...record, state: "waiting" }, file);
  }

  static restore() {
    return kept().map((record) => new Result(record));
  }

  constructor(record, file) {
    lastId = record.id;
    this.#record = record;
    this.#card.dataset.kind = record.kind;
    this.#card.ariaLabel = this.part(".name").textContent = record.name;
    this.#wireButtons();
    this.#transcript.addSegments(record.segments, record.options.target_language);
    if (record.request_id) tint(this.#card, record.request_id);
    if (record.thumbnail) showThumbnail(this.part(".picture"), record.thumbnail);
    if (file) this.#open(file);
    else if (record.kind === "recording") this.#transcript.mute(NO_FILE);
    else if (record.kind === "live") this.#transcript.mute(NO_RECORDING);
    this.#show();
    this.#showNotes();
    byId("results").prepend(this.#card);
    // Browsers break off a page's requests between these two events.
    for (const event of ["beforeunload", "pagehide"]) {
      addEventListener(event, () => this.#keepUnfinished(), { signal: this.signal });
    }
  }

  get signal() {
    return this.#aborter.signal;
  }

  part(selector) {
    return this.#card.querySelector(selector);
  }

  /** `copyOptions` makes the form, and `send` takes the file, its kind and the new options. */
  allowRunningAgain(copyOptions, send) {
    const [button, form] = [this.part(".again"), this.part(".rerun")];
    const toggle = () => (button.ariaExpanded = !(form.hidden = !form.hidden));
    button.onclick = () => {
      const { kind, options } = this.#record;
      const choices = copyOptions(kind, options);
      form.firstElementChild.replaceWith(choices.element);
      this.part(".run").onclick = () => {
        toggle();
        send(this.#file, kind, choices.read(kind));
      };
      toggle();
    };
  }

  /** Its turn has come. */
  begin() {
    this.#began = performance.now();
    this.#record.state = "sending";
    this.#show();
  }

  add(event) {
    if (!this.#unfinished) return;
    // Tokens would take much of the little room that storage has.
    const { type, stated_seconds, tokens, logprobs, ...fields } = event;
    const record = this.#record;
    this.#leaving = false;
    this.#statedSeconds ??= stated_seconds;
    switch (type) {
      case "started":
        Object.assign(record, fields, { state: "running" });
        tint(this.#card, event.request_id);
        break;
      case "delta":
        this.#transcript.addDraft(event);
        break;
      case "retract":
        this.#transcript.dropDraft(event);
        break;
      case "segment":
        record.segments.push(fields);
        this.#transcript.dropDraft(event);
        this.#transcript.addSegments([fields], record.options.target_language);
        break;
      case "done":
        Object.assign(record, { done: fields, took: (performance.now() - this.#began) / 1000 });
        return this.#end("done");
      case "error":
        return this.fail(refusal(event.error).message);
    }
    this.#show();
  }

  /** Does nothing once the request has ended. */
  fail(message) {
    if (!this.#unfinished) return;
    this.#record.error = this.#leaving ? RELOADED : message;
    this.#end(this.#leaving ? "interrupted" : "failed");
  }

  get #unfinished() {
    return UNFINISHED.includes(this.#record.state);
  }

  #wireButtons() {
    this.part(".cancel").onclick = () => {
      this.#end("cancelled");
      this.#aborter.abort();
      this.part(".remove").focus();
    };
    this.part(".remove").onclick = (event) => event.detail > 1 || this.#remove();
    this.#onHandOver(this.part(".copy"), "Not copied.", async (button) => {
      await copy(this.#record);
      button.textContent = "Copied";
      await sleep(1200);
      button.textContent = "Copy";
    });
    for (const button of this.#card.querySelectorAll("[data-format]")) {
      this.#onHandOver(button, "Not saved.", () => save(this.#record, button.dataset.format));
    }
    const chooser = this.part(".chooser");
    this.part(".reopen").onclick = () => chooser.click();
    chooser.onchange = () => {
      const [file] = chooser.files;
      const same = file.size === this.#record.size;
      const other = `That is another file. Choose ${this.#record.name}.`;
      say(this.part(".trouble"), same ? "" : other);
      if (same) this.#open(file);
      chooser.value = "";
      this.#show();
    };
  }

  #onHandOver(button, failure, action) {
    button.onclick = async () => {
      if (button.ariaBusy) return;
      button.ariaBusy = true;
      say(this.part(".trouble"), "");
      const report = ({ message }) => say(this.part(".trouble"), `${failure} ${message}`);
      await action(button).catch(report);
      button.ariaBusy = null;
    };
  }

  #open(file) {
    this.#file = file;
    if (this.#record.kind === "recording") this.#transcript.load(file);
    // An image that has no thumbnail gets no caption either, and that failure gives the cause.
    else if (!this.#record.thumbnail) queueThumbnail(() => this.#addThumbnail()).catch(() => {});
  }

  async #addThumbnail() {
    if (this.signal.aborted) return;
    this.#record.thumbnail = await makeThumbnail(this.#file);
    showThumbnail(this.part(".picture"), this.#record.thumbnail);
    if (!this.#unfinished && this.#card.isConnected) this.#keep();
  }

  #end(state) {
    this.#record.state = state;
    this.#show();
    this.#showNotes();
    this.#keep();
  }

  #keep() {
    if (!keep(this.#record)) say(this.part(".trouble"), NO_ROOM);
  }

  #keepUnfinished() {
    this.#leaving = true;
    if (this.#unfinished) keep({ ...this.#record, state: "interrupted", error: RELOADED });
  }

  #remove() {
    forget(this.#record);
    this.#aborter.abort();
    for (const media of ["audio", ".picture"]) URL.revokeObjectURL(this.part(media).src);
    this.#card.remove();
  }

  #show() {
    const record = this.#record;
    const total = this.#statedSeconds ?? this.#transcript.seconds;
    this.#card.dataset.state = record.state;
    say(this.part(".facts"), facts(record, total));
    const shown = {
      progress: record.state === "running" && total,
      ".cancel": this.#unfinished,
      ".remove": !this.#unfinished,
      ".actions": !this.#unfinished,
      ".export": record.segments.length,
      ".again": this.#file,
      ".reopen": !this.#file && record.kind !== "live",
    };
    for (const [selector, show] of Object.entries(shown)) this.part(selector).hidden = !show;
    if (total) this.part("progress").value = heardSeconds(record) / total;
    if (!this.#unfinished) this.part(".draft").hidden = this.part(".level").hidden = true;
  }

  #showNotes() {
    const { done, error, segments } = this.#record;
    const notes = (done?.warnings ?? []).map((warning) => ["warning", warning]);
    if (done && !segments.length) notes.push(["note", "No speech was heard."]);
    if (error) notes.push(["error", error]);
    for (const [className, textContent] of notes) {
      const note = Object.assign(document.createElement("p"), { className, textContent });
      this.part(".notes").append(note);
    }
  }
}
