/* Times deploykit's ES module and onnxruntime-web in turns. web.py gives the job, and reads each one's least time. */
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const { packages, modules, graphs, calls, first_state, state } = JSON.parse(readFileSync(0, "utf8"));
const ort = createRequire(packages)("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const ROUNDS = 16, TURN_MS = 40;

const tensor = ({ type, data, dims }) => new ort.Tensor(type, data, dims);
const tensors = (given) => Object.fromEntries(Object.entries(given).map(([name, each]) => [name, tensor(each)]));
const feeds = calls.map(tensors), firstState = tensors(first_state);

async function ours(file) {
  const stream = (await (await import(pathToFileURL(file))).load()).stream();
  return () => {
    stream.reset();
    return feeds.map((inputs) => stream.step(inputs));
  };
}

async function theirs(file) {
  const session = await ort.InferenceSession.create(readFileSync(file), { executionProviders: ["wasm"], logSeverityLevel: 4 });
  return async () => {
    const carried = { ...firstState };
    for (const inputs of feeds) {
      const results = await session.run({ ...inputs, ...carried });
      for (const name in state) carried[name] = results[state[name]];
    }
  };
}

const jobs = [];
for (const [name, file] of Object.entries(modules)) jobs.push([name, await ours(file)]);
for (const [name, file] of Object.entries(graphs)) jobs.push([name, await theirs(file)]);
const least = Object.fromEntries(jobs.map(([name]) => [name, Infinity]));
for (let round = 0; round < ROUNDS; round++) {
  for (const [name, job] of jobs) {
    for (let runs = 0, stop = performance.now() + TURN_MS; runs < 2 || performance.now() < stop; runs++) {
      const start = performance.now();
      await job();
      least[name] = Math.min(least[name], (performance.now() - start) / 1000 / feeds.length);
    }
  }
}
console.log(JSON.stringify(least));
process.exit();
