// The choices of model, language, task and prompt: for new requests, and to run one again.

import { fromTemplate, languageName } from "./elements.js";

export class Options {
  element = fromTemplate("options");
  #fields = this.element.elements;
  #models = [];

  constructor() {
    this.#fields.speech_model.onchange = () => this.#showLanguages();
    this.#fields.language.onchange = () => this.#showTasks();
  }

  get speechModel() {
    return this.#models.find((model) => model.id === this.#fields.speech_model.value);
  }

  /** Keeps what has been chosen, as far as these models allow it. */
  offer(models) {
    if (JSON.stringify(models) === JSON.stringify(this.#models)) return;
    const before = this.speechModel;
    this.#models = models;
    for (const kind of ["speech", "vision"]) {
      const served = models.filter((model) => model.kind === kind);
      fill(this.#fields[`${kind}_model`], served.map(({ id }) => new Option(id, id)));
    }
    const { prompt, alt_text, vision_model } = this.#fields;
    prompt.disabled = alt_text.disabled = vision_model.disabled;
    if (JSON.stringify(before) !== JSON.stringify(this.speechModel)) this.#showLanguages();
  }

  /** Returns the fields of a request for a "recording", an "image" or "live" audio. */
  read(kind) {
    const { speech_model, language, task, vision_model, prompt, alt_text } = this.#fields;
    if (kind === "image") {
      return { model: vision_model.value, prompt: prompt.value, alt_text: alt_text.checked };
    }
    return { model: speech_model.value, language: language.value, target_language: task.value };
  }

  /** Returns a copy with only the choices for this kind, set to an earlier request's. */
  copy(kind, { model, language, target_language, prompt, alt_text }) {
    const copy = new Options();
    copy.offer(this.#models);
    copy.element.dataset.kind = kind;
    copy.#fields.prompt.value = prompt ?? "";
    copy.#fields.alt_text.checked = alt_text;
    const chosen = { speech_model: model, vision_model: model, language, task: target_language };
    for (const [name, value] of Object.entries(chosen)) {
      select(copy.#fields[name], value);
      copy.#fields[name].onchange?.();
    }
    return copy;
  }

  #showLanguages() {
    const { languages = [], abilities = [], default_language } = this.speechModel ?? {};
    const detect = abilities.includes("detect_language") ? [new Option("Detect", "auto")] : [];
    const { language } = this.#fields;
    language.replaceChildren(...detect, ...languageOptions(languages));
    language.disabled = language.length < 2;
    select(language, default_language);
    this.#showTasks();
  }

  // Models translate from English or into it, and never between two other languages.
  #showTasks() {
    const { language, task } = this.#fields;
    const source = language.value;
    const offered = (code) => code !== source && (code === "en" || ["auto", "en"].includes(source));
    const targets = (this.speechModel?.target_languages ?? []).filter(offered);
    fill(task, [new Option("Transcribe", ""), ...languageOptions(targets, "Into ")]);
    task.disabled = !targets.length;
  }
}

function languageOptions(codes, prefix = "") {
  const choices = codes.map((code) => new Option(prefix + languageName(code), code));
  return choices.sort((a, b) => a.text.localeCompare(b.text));
}

function fill(field, choices) {
  const chosen = field.value;
  field.replaceChildren(...choices);
  field.disabled = !choices.length;
  select(field, chosen);
}

function select(field, value) {
  if ([...field.options].some((option) => option.value === value)) field.value = value;
}
