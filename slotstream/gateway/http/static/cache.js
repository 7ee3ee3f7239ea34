// The admin's view: every replica's slots, and the requests that hold them.

import { byId, fromTemplate, say, sleep, tint } from "./elements.js";
import { ask } from "./server.js";

const REFRESH_MS = 250;
const RETRY_MS = 2000;
// Longer than a double click or a double tap.
const LINGER_MS = 1500;

let latest = 0;
let pointedAt = false;

export async function watchCache() {
  byId("clear").onclick = () => evict("", "The cached slots were not cleared.");
  // Not `:hover`, which a finger leaves on whatever it touched last.
  byId("requests").onpointerenter = () => (pointedAt = true);
  byId("requests").onpointerleave = () => (pointedAt = false);
  for (;;) {
    const shown = document.hidden || (await refreshCache());
    await sleep(shown ? REFRESH_MS : RETRY_MS);
  }
}

export async function refreshCache() {
  const turn = ++latest;
  let [cache, problem] = [null, ""];
  try {
    cache = await ask("page/cache");
  } catch (error) {
    problem = error.status === 401 ? "Enter the admin key to watch the slots." : error.message;
  }
  if (turn !== latest) return true;
  if (cache) show(cache);
  say(byId("locked"), problem);
  byId("pool").hidden = byId("clear").hidden = !cache;
  return Boolean(cache);
}

/** Returns whether the server did it. */
async function evict(requestId, failure) {
  say(byId("eviction"), "");
  try {
    const path = `page/evict?request_id=${encodeURIComponent(requestId)}`;
    const { unreachable } = await ask(path, "POST");
    if (!unreachable.length) return true;
    const cause = `${unreachable.join(", ")} did not answer, and may still hold the slots.`;
    say(byId("eviction"), `${cause} Try again, or look at the server's log.`);
  } catch (error) {
    say(byId("eviction"), `${failure} ${error.message}`);
  }
  return false;
}

function show({ replicas, slots, requests }) {
  byId("clear").disabled = !slots.some((slot) => slot.state === "cached");
  update(byId("requests"), "request", requests, "request_id", showRequest).forEach(retire);
  const showItem = (element, replica) =>
    showReplica(element, replica, slots.filter((slot) => slot.replica === replica.replica));
  const gone = update(byId("replicas"), "replica", replicas, "replica", showItem);
  for (const element of gone) element.remove();
}

/** Keeps each item's element, so that a click finds it. Returns those whose items are gone. */
function update(parent, template, items, id, showItem) {
  const stale = new Map([...parent.children].map((element) => [element.dataset.id, element]));
  for (const item of items) {
    const element = stale.get(item[id]) ?? parent.appendChild(fromTemplate(template));
    stale.delete((element.dataset.id = item[id]));
    showItem(element, item);
  }
  return [...stale.values()];
}

function showRequest(row, { request_id, kind, state, age_seconds }) {
  tint(row, request_id);
  row.querySelector("code").textContent = request_id;
  row.querySelector(".facts").textContent = `${kind} · ${state} · ${age_seconds.toFixed(0)} s`;
  const button = row.querySelector("button");
  if (row.dataset.ended) button.disabled = false; // A client may use an id again.
  delete row.dataset.ended;
  button.ariaLabel = `Evict ${request_id}`;
  button.onclick = async ({ detail }) => {
    if (detail > 1) return; // On a narrow screen, the results above can move the list too.
    button.disabled = true;
    const evicted = await evict(request_id, `${request_id} was not evicted.`);
    button.disabled = evicted || Boolean(row.dataset.ended);
  };
}

/** An ended request keeps its row for now, or the next would slide under the pointer. */
function retire(row) {
  row.dataset.ended ??= performance.now();
  row.querySelector(".facts").textContent = "ended";
  row.querySelector("button").disabled = true;
  if (!pointedAt && performance.now() - row.dataset.ended > LINGER_MS) row.remove();
}

function showReplica(section, { replica, ready, cache, decoder }, slots) {
  section.querySelector("h3").textContent = replica;
  section.querySelector(".facts").textContent = ready
    ? `${cache.device} · ${cache.precision} · ${decoder.mode}`
    : "not ready";
  for (const kind of ["cross", "self"]) {
    const { total, leased } = cache[`${kind}_slots`];
    const queued = kind === "cross" && cache.queued_windows;
    section.querySelector(`.${kind}-count`).textContent =
      `${leased} of ${total} leased${queued ? `, ${queued} queued` : ""}`;
    const held = slots.filter((slot) => slot.kind === kind);
    showSlots(section.querySelector(`.${kind}`), total, held);
  }
}

function showSlots(grid, total, held) {
  if (grid.children.length !== total) {
    const cell = () => Object.assign(document.createElement("i"), { className: "slot" });
    grid.replaceChildren(...Array.from({ length: total }, cell));
  }
  const byIndex = new Map(held.map((slot) => [slot.index, slot]));
  [...grid.children].forEach((cell, index) => {
    const { state = "free", request_id, tokens } = byIndex.get(index) ?? {};
    cell.dataset.state = state;
    cell.title = request_id ? `${state}: ${request_id}, ${tokens} positions` : state;
    if (request_id) tint(cell, request_id);
  });
}
