import { loadSync } from "./denoiser.js";

const BLOCK = 128; // the samples in one call of `process`

/* Samples that wait until a whole block of them is ready. */
class Queue {
  #ring = new Float32Array(4096);
  #start = 0;
  length = 0;

  push(samples, count) {
    for (let i = 0; i < count; i++) this.#ring[(this.#start + this.length++) % this.#ring.length] = samples[i];
  }

  shiftInto(block) {
    for (let i = 0; i < BLOCK; i++) block[i] = this.#ring[(this.#start + i) % this.#ring.length];
    this.#start = (this.#start + BLOCK) % this.#ring.length;
    this.length -= BLOCK;
  }
}

/* Everything is made beforehand, as a pause for garbage collection would be heard. */
class Denoiser extends AudioWorkletProcessor {
  inputs = { wave: { data: new Float32Array(BLOCK), dims: [1, BLOCK] } };
  outputs = { clean: { data: new Float32Array(1024) } };
  before = new Queue();
  after = new Queue();

  constructor({ processorOptions: wasm }) {
    super();
    this.stream = loadSync(wasm).stream();
  }

  process(inputs, outputs) {
    const { data } = this.inputs.wave;
    if (inputs[0].length) data.set(inputs[0][0]);
    else data.fill(0);
    const { clean } = this.stream.step(this.inputs, this.outputs);
    // The model looks ahead, so its first steps give nothing. The sound before waits as long, to stay in step.
    this.before.push(data, BLOCK);
    this.after.push(clean.data, clean.dims[1]);
    if (this.after.length >= BLOCK) {
      this.before.shiftInto(outputs[0][0]);
      this.after.shiftInto(outputs[1][0]);
    }
    return true;
  }
}

registerProcessor("denoiser", Denoiser);
