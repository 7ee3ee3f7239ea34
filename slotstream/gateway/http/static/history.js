// Keeps results over a reload, and no longer than the tab. Files and the key are never stored.

const PREFIX = "slotstream.result.";

/** Returns whether there was room, and storage is allowed. */
export function keep(record) {
  try {
    sessionStorage.setItem(PREFIX + record.id, JSON.stringify(record));
    return true;
  } catch {
    forget(record);
    return false;
  }
}

export function forget(record) {
  storage()?.removeItem(PREFIX + record.id);
}

/** Returns the records, oldest first. */
export function kept() {
  return Object.entries(storage() ?? {})
    .filter(([name]) => name.startsWith(PREFIX))
    .map(([, json]) => JSON.parse(json))
    .sort((a, b) => a.id - b.id);
}

function storage() {
  try {
    return sessionStorage;
  } catch {
    return null; // A browser that blocks cookies blocks this too.
  }
}
