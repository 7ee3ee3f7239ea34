// The server's state, at the top of the page.

import { byId, say } from "./elements.js";
import { ask } from "./server.js";

let latest = 0;

/** Returns the served models, or nothing if they are not known. */
export async function refreshStatus() {
  const turn = ++latest;
  let models, status;
  try {
    const { data } = await ask("v1/models");
    const { draining, unready, default_languages } = await ask("page/status");
    models = data
      .filter((model) => model.id === model.root)
      .map((model) => ({ ...model, default_language: default_languages[model.id] }));
    status = describe(draining, unready);
  } catch (problem) {
    status = ["failed", problem.label, problem.message];
  }
  // A slow answer about an earlier key must not replace the answer about this one.
  if (turn !== latest) return undefined;
  const [state, label, advice] = status;
  byId("status").dataset.state = byId("advice").dataset.state = state;
  say(byId("status"), label);
  say(byId("advice"), advice);
  return models;
}

function describe(draining, unready) {
  if (draining) {
    const cause = "The server is finishing its requests, and takes no new ones.";
    return ["waiting", "Shutting down", `${cause} Send yours once it has been started again.`];
  }
  if (unready.length) {
    const cause = `Not ready yet: ${unready.join(", ")}.`;
    return ["waiting", "Warming up", `${cause} Wait, and if it lasts, look at the server's log.`];
  }
  return ["ready", "Ready", ""];
}
