// Fetches jobs, shows progress, and has workers do the work, since a failure can leave the runtime
// unusable and only a worker can be replaced.
import { decode, encode } from "./frames.js";

const element = (id) => document.getElementById(id);
const workers = new Map();

function work(job) {
  const key = `${job.session.bundle} ${job.session.lowestLimits}`;
  if (!workers.has(key)) workers.set(key, new Worker("worker.js", { type: "module" }));
  const worker = workers.get(key);
  return new Promise((resolve) => {
    const finish = ({ spoilt, ...reply }) => {
      clearTimeout(timer);
      if (spoilt) {
        worker.terminate();
        workers.delete(key);
      }
      resolve(reply);
    };
    const giveUp = (error) => finish({ error, spoilt: true });
    const timer = job.patience && setTimeout(giveUp, 1000 * job.patience, "the run never ended");
    worker.onmessage = ({ data }) => finish(data);
    worker.onerror = (event) => giveUp(event.message ?? "the runtime could not be started");
    worker.postMessage(job);
  });
}

async function take(job) {
  if (job.task === "announce") {
    element("outcome").textContent = job.title;
    element("busy").hidden = true;
  } else if (element("steps").lastChild?.textContent !== job.title) {
    element("steps").append(Object.assign(document.createElement("li"), { textContent: job.title }));
  }
  const reply = job.task === "announce" ? { result: null } : await work(job);
  await fetch("reply", { method: "POST", body: encode(reply) });
}

try {
  for (;;) {
    const frame = await (await fetch("job")).arrayBuffer();
    if (frame.byteLength) take(decode(frame));
  }
} catch {
  element("status").textContent = "The command has ended. You can close this page.";
  element("busy").hidden = true;
}
