// A small picture of a photograph, as text that can be kept with its result.

import { convert } from "./server.js";

const SHORT_SIDE = 300;
const LONG_SIDE = 600;

/** Returns a JPEG in base64. The server reads the formats that this browser does not. */
export async function makeThumbnail(file) {
  const picture = await createImageBitmap(file).catch(async () =>
    createImageBitmap(await convert("page/thumbnail", file)),
  );
  const sides = [picture.width, picture.height];
  const scale = Math.min(1, SHORT_SIDE / Math.min(...sides), LONG_SIDE / Math.max(...sides));
  const [width, height] = sides.map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(picture, 0, 0, width, height);
  picture.close();
  return canvas.toDataURL("image/jpeg", 0.8).split(",")[1];
}

export function showThumbnail(image, base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  image.src = URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" }));
  image.hidden = false;
}
