const RATE = 8000; // the model's. The browser resamples to it and from it.
const $ = (id) => document.getElementById(id);
const tracks = [$("before"), $("after")];
const wasm = fetch("denoiser.wasm").then((response) => response.arrayBuffer());
let recording, playing;

/* The recording through the worklet, whose first output is the sound before, and whose second is the sound after. */
async function denoise(context, loop) {
  await context.audioWorklet.addModule("worklet.js");
  const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 2, outputChannelCount: [1, 1] };
  const worklet = new AudioWorkletNode(context, "denoiser", { ...mono, processorOptions: await wasm });
  worklet.onprocessorerror = (event) => ($("status").textContent = event.message);
  const source = new AudioBufferSourceNode(context, { buffer: recording, loop });
  source.connect(worklet);
  source.start();
  return worklet;
}

const decibels = (samples) => 10 * Math.log10(samples.reduce((sum, x) => sum + x * x, 1e-8) / samples.length);

function draw(track, samples) {
  const canvas = track.parentNode.querySelector("canvas"), pen = canvas.getContext("2d"), { width, height } = canvas;
  pen.clearRect(0, 0, width, height);
  pen.fillStyle = "#1769c2";
  for (let x = 0, each = samples.length / width; x < width; x++) {
    const peak = samples.subarray(x * each, (x + 1) * each + 1).reduce((most, y) => Math.max(most, Math.abs(y)), 0.005);
    pen.fillRect(x, (height * (1 - peak)) / 2, 1, height * peak);
  }
  track.parentNode.querySelector("output").value = `${decibels(samples).toFixed(1)} dB`;
}

async function open(file) {
  stop();
  $("player").disabled = true;
  recording = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
  const context = new OfflineAudioContext(2, recording.length, RATE), both = context.createChannelMerger(2);
  const worklet = await denoise(context, false);
  tracks.forEach((_, i) => worklet.connect(both, i, i));
  both.connect(context.destination);
  const rendered = await context.startRendering();
  tracks.forEach((track, i) => draw(track, rendered.getChannelData(i)));
  $("status").textContent = `${recording.duration.toFixed(1)} seconds. Switch between the two while it plays.`;
  $("player").disabled = false;
}

async function play() {
  const context = (playing = new AudioContext({ sampleRate: RATE })), meter = new AnalyserNode(context);
  $("play").textContent = "Stop";
  const worklet = await denoise(context, true), gains = tracks.map(() => new GainNode(context, { gain: 0 }));
  gains.forEach((gain, i) => worklet.connect(gain, i).connect(meter));
  meter.connect(context.destination);
  // A short fade, so that the switch does not click.
  $("player").onchange = () => gains.forEach(({ gain }, i) => gain.setTargetAtTime(+tracks[i].checked, context.currentTime, 0.01));
  $("player").onchange();
  for (const heard = new Float32Array(meter.fftSize); playing === context; await new Promise(requestAnimationFrame)) {
    meter.getFloatTimeDomainData(heard);
    $("level").value = decibels(heard);
  }
}

function stop() {
  playing?.close();
  playing = undefined;
  $("play").textContent = "Play";
  $("level").value = $("level").min;
}

$("file").onchange = ({ target: { files: [file] } }) => {
  if (file) open(file).catch((error) => ($("status").textContent = `${file.name}: ${error.message}`));
};
$("play").onclick = () => (playing ? stop() : play());
