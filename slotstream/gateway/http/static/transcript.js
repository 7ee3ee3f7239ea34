// A result's text: provisional at first, then in segments whose times and words play the file.

import { clock, fromTemplate, say } from "./elements.js";

export class Transcript {
  #drafts = new Map();
  #lines = [];
  #playing;
  #part;
  #audio;

  /** `part` finds an element of the result's card. */
  constructor(part) {
    this.#part = part;
    this.#audio = part("audio");
    this.#audio.ontimeupdate = () => this.#markPlaying();
    this.#audio.onplay = () => {
      for (const other of document.querySelectorAll("audio")) {
        if (other !== this.#audio) other.pause();
      }
    };
  }

  /** The length that the browser finds, for a file whose header states none. */
  get seconds() {
    return Number.isFinite(this.#audio.duration) ? this.#audio.duration : null;
  }

  load(file) {
    this.#audio.onloadedmetadata = () => this.#allowPlaying(true, "");
    this.#audio.onerror = () =>
      this.mute("This browser cannot play this format. To listen here, convert it to MP3 or WAV.");
    this.#audio.src = URL.createObjectURL(file);
  }

  mute(reason) {
    this.#allowPlaying(false, reason);
  }

  addDraft({ window, channel, text }) {
    const key = `${window}/${channel}`;
    this.#drafts.set(key, (this.#drafts.get(key) ?? "") + text);
    this.#showDrafts();
  }

  dropDraft({ window, channel }) {
    this.#drafts.delete(`${window}/${channel}`);
    this.#showDrafts();
  }

  /** `language` is that of the text. */
  addSegments(segments, language) {
    const lines = segments.map((segment) => this.#line(segment, language));
    this.#following(() => lines.forEach((line) => this.#part(".final").append(line)));
  }

  #line({ start, end, text, words, language: spoken }, language) {
    const line = fromTemplate("line");
    const [time, sentence] = line.children;
    time.textContent = clock(start);
    time.ariaLabel = `Play from ${clock(start)}`;
    time.disabled = this.#audio.hidden;
    time.onclick = () => this.#play(start);
    if (language || spoken) sentence.lang = language || spoken;
    const pieces = words.length ? words : [{ word: text, start }];
    for (const { word } of pieces) {
      sentence.append(Object.assign(document.createElement("span"), { textContent: word }));
    }
    sentence.onclick = ({ target }) => {
      const piece = pieces[[...sentence.children].indexOf(target)];
      // A drag that selects text ends with a click too.
      if (getSelection().isCollapsed) this.#play(piece?.start ?? start);
    };
    this.#lines.push({ line, start, end });
    return line;
  }

  #play(seconds) {
    if (this.#audio.hidden) return;
    this.#audio.currentTime = seconds;
    this.#audio.play().catch(() => {}); // A pause rejects it, and a real failure fires `onerror`.
  }

  #allowPlaying(allowed, reason) {
    this.#audio.hidden = !allowed;
    this.#part(".text").classList.toggle("playable", allowed);
    this.#part(".final").title = reason;
    say(this.#part(".silent"), reason);
    for (const { line } of this.#lines) line.firstElementChild.disabled = !allowed;
  }

  #markPlaying() {
    const now = this.#audio.currentTime;
    this.#playing?.classList.remove("playing");
    this.#playing = this.#lines.findLast(({ start, end }) => start <= now && now < end)?.line;
    this.#playing?.classList.add("playing");
  }

  #showDrafts() {
    const inOrder = [...this.#drafts].sort(([a], [b]) => parseInt(a) - parseInt(b));
    const draft = this.#part(".draft");
    this.#following(() => {
      draft.lastElementChild.textContent = inOrder.map(([, text]) => text.trim()).join(" ");
      draft.hidden = false;
    });
  }

  /** Keeps the newest text in view, unless the reader has scrolled up. */
  #following(change) {
    const text = this.#part(".text");
    const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 24;
    change();
    if (atEnd) text.scrollTop = text.scrollHeight;
  }
}
