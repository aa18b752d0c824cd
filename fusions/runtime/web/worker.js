// Does each job of browser.py with onnxruntime-web.
import { ARRAYS } from "./frames.js";

// Any other error is an exception inside the runtime, which frees no lock: its next call would hang.
const REFUSAL = /Non-zero status code returned|^Can't create a session|^\[WebGPU\] Kernel/;

let ort, device, deviceError, keeper, spoilt = false;
const bytesAt = async (url) => new Uint8Array(await (await fetch(url)).arrayBuffer());

function failure(error) {
  spoilt ||= !REFUSAL.test(error.message);
  return typeof error === "number" ? `the runtime failed with code ${error}` : String(error.message ?? error);
}

// The runtime makes its own device, so this is where to learn of it and to lower its limits.
function watchDevices(lowestLimits) {
  const request = GPUAdapter.prototype.requestDevice;
  GPUAdapter.prototype.requestDevice = async function (wanted = {}) {
    device = await request.call(this, lowestLimits ? { ...wanted, requiredLimits: {} } : wanted);
    device.addEventListener("uncapturederror", ({ error }) => (deviceError ??= error.message));
    return device;
  };
}

async function start({ bundle, provider, lowestLimits }) {
  if (provider === "webgpu") {
    // A browser that has just started may still be looking for its GPU.
    for (let tries = 0; !(await navigator.gpu?.requestAdapter()); tries++) {
      if (tries === 10) throw Error("this browser has no WebGPU adapter");
      await new Promise((resolve) => setTimeout(resolve, 300));
    }
    watchDevices(lowestLimits);
  }
  ort = await import(`./dist/${bundle}`);
  ort.env.logLevel = "fatal";
  if (provider === "webgpu") ort.env.wasm.numThreads = 1;
}

async function open(session, resident = []) {
  const data = Object.entries(session.data).map(async ([path, url]) => ({ path, data: await bytesAt(url) }));
  const [model, ...externalData] = await Promise.all([bytesAt(session.model), ...data]);
  const options = {
    executionProviders: [session.provider],
    externalData,
    logSeverityLevel: 4,
    graphOptimizationLevel: session.optimize ? "all" : "disabled",
    enableGraphCapture: session.capture,
    extra: {
      session: { disable_cpu_ep_fallback: session.fallback ? "0" : "1" },
      ep: { webgpuexecutionprovider: { enableInt64: session.int64 ? "1" : "0" } },
    },
  };
  if (session.capture) options.preferredOutputLocation = "gpu-buffer";
  else if (resident.length && session.provider === "webgpu")
    options.preferredOutputLocation = Object.fromEntries(resident.map((name) => [name, "gpu-buffer"]));
  const opened = performance.now();
  return { ...session, opened, loaded: await ort.InferenceSession.create(model, options) };
}

function upload(tensor, { data }) {
  const padded = new Uint8Array(tensor.gpuBuffer.size);
  padded.set(new Uint8Array(data.buffer));
  device.queue.writeBuffer(tensor.gpuBuffer, 0, padded);
}

// onnxruntime-web gives a caller's buffer a new handle in every run, and a captured graph keeps the
// handles of its first. A buffer that the runtime made keeps its handle, so inputs use such a one.
async function lastingBuffer(session, size) {
  const options = { executionProviders: ["webgpu"], preferredOutputLocation: "gpu-buffer" };
  session.maker ??= await ort.InferenceSession.create(await bytesAt(session.negation), options);
  const { y } = await session.maker.run({ x: new ort.Tensor(new Float32Array(size / 4)) });
  return y.gpuBuffer;
}

// Returns a function that runs the session on a feed like this one. Under capture every input
// keeps one buffer; otherwise only the resident ones have a buffer.
async function bind(session, like, resident = []) {
  const buffers = {};
  for (const [name, { type, dims, data }] of Object.entries(like)) {
    if (!session.capture && !(session.provider === "webgpu" && resident.includes(name) && data.length)) continue;
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST | GPUBufferUsage.COPY_SRC;
    const size = Math.ceil(data.byteLength / 16) * 16;
    const buffer = session.capture ? await lastingBuffer(session, size) : device.createBuffer({ size, usage });
    buffers[name] = ort.Tensor.fromGpuBuffer(buffer, { dataType: type, dims });
    upload(buffers[name], like[name]);
  }
  return async (feed) => {
    const inputs = {};
    for (const [name, given] of Object.entries(feed)) {
      inputs[name] = buffers[name] ?? new ort.Tensor(given.type, given.data, given.dims);
      if (buffers[name] && !resident.includes(name)) upload(buffers[name], given);
    }
    const outputs = await session.loaded.run(inputs);
    const read = [];
    for (const name of session.loaded.outputNames) {
      const tensor = outputs[name];
      if (!resident.includes(name)) read.push([name, await contentOf(tensor)]);
      else if (!session.capture) tensor.dispose();
    }
    if (deviceError) throw ignored(deviceError);
    return read;
  };
}

const ignored = (message) => Error(`the runtime ignored an error of the device: ${message}`);

// An error that is not asked for may arrive only after the outputs.
async function watched(run) {
  device?.pushErrorScope("validation");
  const outputs = await run();
  const error = await device?.popErrorScope();
  if (error) throw ignored(error.message);
  return outputs;
}

async function contentOf(tensor) {
  const { buffer, byteOffset, length } = await tensor.getData();
  return { type: tensor.type, dims: tensor.dims, data: new ARRAYS[tensor.type](buffer, byteOffset, length) };
}

const TASKS = {
  async describe({ session }) {
    const adapter = session.provider === "webgpu" && (await navigator.gpu.requestAdapter());
    const { vendor, architecture, description } = adapter?.info ?? {};
    return {
      browser: navigator.userAgent.match(/(Firefox|Chrome|Version)\/\d+/)?.[0].replace("/", " ") ?? "a browser",
      adapter: [vendor, architecture, description].filter(Boolean).join(" "),
    };
  },

  async load({ sessions }) {
    const errors = [];
    for (const each of sessions) {
      if (spoilt) break;
      errors.push(await open(each).then(({ loaded }) => loaded.release().then(() => null), failure));
    }
    return errors;
  },

  async run(job) {
    const session = await open(job.session);
    const run = await bind(session, job.feeds[0]);
    const outcomes = [];
    for (const feed of job.feeds) {
      // What follows a failure is tried again by a new worker.
      if (spoilt) break;
      outcomes.push(await watched(() => run(feed)).catch(failure));
    }
    // The runtime keeps its device for as long as any session lives.
    if (session.keepDevice) keeper ??= session;
    if (!spoilt && session !== keeper) await session.loaded.release();
    return outcomes;
  },

  async race({ sessions, feeds, resident, rounds, runs }) {
    const entrants = [];
    for (const [index, each] of sessions.entries()) {
      const session = await open(each, resident.filter((name) => !(name in feeds[index][0]))).catch(failure);
      entrants.push({ session, feeds: feeds[index], opening: performance.now() - session.opened });
    }
    const rows = [];
    for (const size of feeds[0].keys()) {
      for (const entrant of entrants) {
        const feed = entrant.feeds[size];
        const start = performance.now();
        entrant.laps = [];
        entrant.error = typeof entrant.session === "string" ? entrant.session : null;
        entrant.run = entrant.error ? null : await bind(entrant.session, feed, resident);
        await entrant.run?.(feed).catch((error) => (entrant.error = failure(error)));
        entrant.first = performance.now() - start + (rows.length ? 0 : entrant.opening);
      }
      const ready = entrants.filter((each) => !each.error);
      for (let turn = 0; turn < rounds; turn++)
        for (const entrant of turn % 2 ? ready.toReversed() : ready)
          for (let lap = -1; lap < runs; lap++) {
            const start = performance.now();
            await entrant.run(entrant.feeds[size]);
            if (lap >= 0) entrant.laps.push(performance.now() - start);
          }
      rows.push(entrants.map((each) => each.error ?? [each.first, each.laps]));
    }
    spoilt = true;  // The quickest way to give the memory back.
    return rows;
  },
};

onmessage = async ({ data: job }) => {
  try {
    if (!ort) await start(job.session);
    const result = await TASKS[job.task](job);
    postMessage({ result, spoilt });
  } catch (error) {
    postMessage({ error: failure(error), spoilt });
  }
};
