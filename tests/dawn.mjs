// `node dawn.mjs PAGE DAWN RUNTIME ADDRESS` does the work of the page in the folder PAGE without a
// browser. DAWN is where the package `webgpu` is installed, and RUNTIME is an onnxruntime-web.
import { fork } from "node:child_process";
import { createRequire, registerHooks } from "node:module";
import { pathToFileURL } from "node:url";

const args = process.argv.slice(2);
const [page, dawn, runtime] = args.map((folder) => pathToFileURL(`${folder}/`));
const browserless = fetch;
globalThis.fetch = (url, options) => browserless(new URL(url, args.at(-1)), options);

// A process stands for a worker, so that a crash of the driver ends only one job.
class Worker {
  child = fork(import.meta.filename, args, { serialization: "advanced", execArgv: ["--liftoff-only"] })
    .on("message", (data) => this.onmessage({ data }))
    .on("exit", () => this.child.killed || this.onerror({ message: "the driver crashed" }));
  postMessage = (job) => this.child.send(job);
  terminate = () => this.child.kill();
}

// Node sends no array in shared memory, and receives each as a part of a larger one.
const owned = (part) =>
  ArrayBuffer.isView(part) ? part.slice()
  : Array.isArray(part) ? part.map(owned)
  : part?.constructor === Object ? Object.fromEntries(Object.entries(part).map(([k, v]) => [k, owned(v)]))
  : part;

async function bePage() {
  const element = () => ({ append() {} });
  Object.assign(globalThis, { Worker, document: { getElementById: element, createElement: element } });
  await import(new URL("page.js", page));
  process.exit();
}

async function beWorker() {
  const { create, globals } = createRequire(dawn)("webgpu");
  Object.assign(globalThis, globals, { onmessage: null, postMessage: (reply) => process.send(owned(reply)) });
  navigator.gpu = create([]);
  // Dawn's binding takes no shared memory, and its features lack a method of sets.
  const { writeBuffer } = GPUQueue.prototype;
  GPUQueue.prototype.writeBuffer = function (buffer, at, data, ...range) {
    writeBuffer.call(this, buffer, at, data instanceof SharedArrayBuffer ? new Uint8Array(data) : data, ...range);
  };
  GPUSupportedFeatures.prototype.forEach = function (take) { [...this].forEach(take); };

  registerHooks({
    resolve: (name, context, next) => next(name.startsWith("./dist/") ? new URL(name, runtime).href : name, context),
  });
  await import(new URL("worker.js", page));
  process.on("message", (job) => onmessage({ data: owned(job) }));
  process.on("disconnect", () => process.kill(process.pid));
}

await (process.send ? beWorker() : bePage());
