// Runs on the audio thread, and hands the page the microphone's samples ten times a second.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    #samples = [];

    constructor() {
      super();
      this.port.onmessage = () => {
        this.#send();
        this.port.postMessage(null);
      };
    }

    process([[channel = []]]) {
      this.#samples.push(...channel);
      if (this.#samples.length >= sampleRate / 10) this.#send();
      return true;
    }

    #send() {
      this.port.postMessage(Float32Array.from(this.#samples.splice(0)));
    }
  },
);
