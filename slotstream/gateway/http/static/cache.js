// The admin's view: every replica's slots, and the requests that hold them.

import { byId, fromTemplate, tint } from "./elements.js";
import { call } from "./server.js";

const REFRESH_MS = 250;
const RETRY_MS = 2000;

export async function watchCache() {
  byId("clear").onclick = () => evict("");
  for (;;) {
    const shown = document.hidden || (await refreshCache());
    await new Promise((resolve) => setTimeout(resolve, shown ? REFRESH_MS : RETRY_MS));
  }
}

export async function refreshCache() {
  let problem = "";
  try {
    show(await (await call("page/cache")).json());
  } catch (error) {
    problem = error.status === 401 ? "Enter the admin key to watch the slots." : error.message;
  }
  byId("locked").textContent = problem;
  byId("locked").hidden = !problem;
  byId("pool").hidden = byId("clear").hidden = Boolean(problem);
  return !problem;
}

async function evict(requestId) {
  await call(`page/evict?request_id=${encodeURIComponent(requestId)}`, { method: "POST" });
  await refreshCache();
}

function show({ replicas, slots, requests }) {
  byId("clear").disabled = !slots.some((slot) => slot.state === "cached");
  update(byId("requests"), "request", requests, (request) => request.request_id, showRequest);
  update(byId("replicas"), "replica", replicas, (replica) => replica.replica, (element, replica) =>
    showReplica(element, replica, slots.filter((slot) => slot.replica === replica.replica)),
  );
}

/** Keeps each item's element, so that a button is not replaced in the middle of a click. */
function update(parent, template, items, idOf, showItem) {
  const stale = new Map([...parent.children].map((element) => [element.dataset.id, element]));
  for (const item of items) {
    const element = stale.get(idOf(item)) ?? parent.appendChild(fromTemplate(template));
    stale.delete((element.dataset.id = idOf(item)));
    showItem(element, item);
  }
  for (const element of stale.values()) element.remove();
}

function showRequest(row, { request_id, kind, state, age_seconds }) {
  tint(row, request_id);
  row.querySelector("code").textContent = request_id;
  row.querySelector(".facts").textContent = `${kind} · ${state} · ${age_seconds.toFixed(0)} s`;
  row.querySelector("button").onclick = () => evict(request_id);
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
