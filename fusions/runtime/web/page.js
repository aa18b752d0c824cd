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

// What the page does by itself.
const CHORES = {
  announce({ title }) {
    element("outcome").textContent = title;
  },
  restart() {
    workers.forEach((worker) => worker.terminate());
    workers.clear();
  },
};

async function take(job) {
  element("busy").hidden = job.task === "announce";
  let reply = { result: null };
  if (job.task in CHORES) {
    CHORES[job.task](job);
  } else {
    if (element("steps").lastChild?.textContent !== job.title)
      element("steps").append(Object.assign(document.createElement("li"), { textContent: job.title }));
    reply = await work(job);
  }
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
