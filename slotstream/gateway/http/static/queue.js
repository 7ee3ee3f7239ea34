// A browser opens six connections to a host. Long calls take turns on four of them, so that the
// status and the Cache panel always have one each.

function queue(places) {
  const waiting = [];
  return async (work) => {
    if (places) places--;
    else await new Promise((resolve) => waiting.push(resolve));
    try {
      return await work();
    } finally {
      if (waiting.length) waiting.shift()();
      else places++;
    }
  };
}

export const queueUpload = queue(3);
export const queueThumbnail = queue(1);
