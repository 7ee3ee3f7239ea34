// Streams a transcript: node transcribe.js FILE [HOST:PORT]
// `npm run generate` makes the client in gen/ from the .proto files.

import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";

import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { Speech } from "./gen/slotstream_protos/v1/speech_pb.js";

async function* upload(path, size) {
  const mode = { case: "file", value: { sizeBytes: BigInt(size) } };
  yield { message: { case: "config", value: { options: {}, mode } } };
  for await (const chunk of createReadStream(path)) {
    yield { message: { case: "chunk", value: chunk } };
  }
}

async function transcribe(path, server) {
  const speech = createClient(Speech, createGrpcTransport({ baseUrl: `http://${server}` }));
  const key = process.env.SLOTSTREAM_API_KEY;
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const { size } = await stat(path);
  for await (const { event } of speech.streamingTranscribe(upload(path, size), { headers })) {
    if (event.case === "segment") {
      const { start, end, text } = event.value;
      console.log(`[${start.toFixed(2)} - ${end.toFixed(2)}] ${text.trim()}`);
    } else if (event.case === "done") {
      for (const warning of event.value.warnings) console.error(`warning: ${warning}`);
    }
  }
}

const [path, server = "127.0.0.1:50051"] = process.argv.slice(2);
try {
  if (!path) throw new Error("usage: node transcribe.js FILE [HOST:PORT]");
  await transcribe(path, server);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
