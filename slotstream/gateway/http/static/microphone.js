// Sends the microphone over a WebSocket, and shows what comes back.

import { key, unreachable } from "./server.js";

const INSECURE =
  "A browser gives its microphone only to pages on HTTPS or on localhost. " +
  "Open the page there, or record a file and choose that.";
const NO_SOCKET =
  "The server's WebSocket could not be opened. " +
  "Check that the server is running, and that any proxy passes WebSockets on.";
const REFUSALS = {
  NotAllowedError:
    "This page may not use the microphone. Allow it beside the address bar, or in the " +
    "system's privacy settings, and press Speak again.",
  NotFoundError: "No microphone was found. Connect one, and press Speak again.",
  NotReadableError:
    "The microphone could not be opened. Close other programs that use it, and press Speak again.",
};

/** Listens until `stop` is aborted, and returns once the last words have arrived. */
export async function listen(result, options, stop) {
  if (!navigator.mediaDevices) throw new Error(INSECURE);
  const hello = { key: key(), options };
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(REFUSALS[error.name] ?? `The microphone failed: ${error.message}`);
  });
  const context = new AudioContext();
  const release = () => microphone.getTracks().forEach((track) => track.stop());
  try {
    await context.audioWorklet.addModule("static/capture.js").catch(() => {
      throw unreachable();
    });
    const socket = new WebSocket(new URL("page/live", location.href.replace(/^http/, "ws")));
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const capture = new AudioWorkletNode(context, "capture", mono);
    const draw = levelMeter(result.part(".level"));
    capture.port.onmessage = ({ data }) => {
      if (socket.readyState === WebSocket.OPEN) socket.send(data ?? "end");
      if (data) return draw(data);
      capture.port.onmessage = null;
      release();
    };
    socket.onmessage = ({ data }) => result.add(JSON.parse(data));
    let opened = false;
    socket.onopen = () => {
      opened = true;
      socket.send(JSON.stringify({ ...hello, sample_rate: context.sampleRate }));
      context.createMediaStreamSource(microphone).connect(capture);
      when(stop, () => capture.port.postMessage("flush"));
    };
    when(result.signal, () => socket.close());
    await new Promise((resolve) => (socket.onclose = resolve));
    if (!opened) throw new Error(NO_SOCKET);
  } finally {
    release();
    await context.close();
  }
}

function when(signal, action) {
  if (signal.aborted) action();
  else signal.addEventListener("abort", action);
}

function levelMeter(canvas) {
  const peaks = [];
  canvas.hidden = false;
  return (samples) => {
    peaks.unshift(samples.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0));
    canvas.width = canvas.clientWidth * 2;
    peaks.splice(canvas.width / 10);
    const pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(canvas).color;
    peaks.forEach((peak, age) => {
      const height = Math.max(3, Math.min(1, peak) * canvas.height);
      pen.roundRect(canvas.width - 10 * (age + 1), (canvas.height - height) / 2, 5, height, 3);
    });
    pen.fill();
  };
}
