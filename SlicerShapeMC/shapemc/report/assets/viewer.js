// The sliders, the volumes and the camera. Points are in LPS, and the camera starts in front of the patient.

const PALETTE = [[110, 170, 220], [235, 165, 110], [120, 195, 160], [205, 150, 195], [220, 205, 115], [165, 170, 180]];
const RAMP = [[222, 232, 242], [250, 215, 120], [235, 130, 60], [165, 30, 50]];

const byId = (id) => document.getElementById(id);
const scene = JSON.parse(byId("scene").textContent), canvas = byId("view");
const [mean, variation, structures] = [scene.points, scene.variation, scene.structures].map(unpacked);
const [faces, lines] = [scene.faces, scene.lines].map((cells) => Int32Array.from(unpacked(cells)));
const modes = scene.modes.map(unpacked), meanVolumes = volumesOf(mean);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const lengthsOf = (vectors) => variation.map((_, i) => Math.hypot(...vectors.subarray(3 * i, 3 * i + 3)));
const mostVariation = largest(variation);
// Leave room for the first mode at either end of its slider.
const reach = largest([-3, 3].map((sd) => largest(lengthsOf(mean.map((x, i) => x + scene.moves * sd * modes[0][i])))));
const camera = { yaw: 0, pitch: 0, zoom: 1 };
let waiting = false;

function unpacked({ base64, step }) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  return Float32Array.from(new Int16Array(bytes.buffer), (value) => value * step);
}

/** Six times each structure's signed volume, by the divergence theorem. */
function volumesOf(p) {
  const sums = scene.volumes.map(() => 0);
  for (let f = 0; sums.length && f < faces.length; f += 3) {
    const a = 3 * faces[f], b = 3 * faces[f + 1], c = 3 * faces[f + 2];
    sums[structures[faces[f]]] += p[a] * (p[b + 1] * p[c + 2] - p[b + 2] * p[c + 1])
      + p[a + 1] * (p[b + 2] * p[c] - p[b] * p[c + 2]) + p[a + 2] * (p[b] * p[c + 1] - p[b + 1] * p[c]);
  }
  return sums;
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const sliders = scene.shares.map((share, mode) => {
  const label = add(byId("sliders"), "label"), row = add(label, "span", { className: "row" });
  add(row, "span", { textContent: `Mode ${mode + 1}` });
  add(row, "small", { textContent: `${share.toFixed(share < 10 ? 1 : 0)}% of variance` });
  const input = add(label, "input", { type: "range", min: -3, max: 3, step: 0.1, value: 0, oninput: redraw });
  return { input, readout: add(row, "span") };
});

const volumeReadouts = scene.volumes.map((_, structure) => {
  const row = add(byId("volumes"), "div", { className: "row" }), name = add(row, "span");
  if (scene.volumes.length > 1) add(name, "i").style.background = `rgb(${PALETTE[structure % PALETTE.length]})`;
  name.append(scene.volumes.length > 1 ? `Volume, ${scene.names[structure]}` : "Volume");
  return add(row, "output");
});

function projected(points) {
  const scale = 0.52 * camera.zoom * Math.min(canvas.width, canvas.height) / (reach || 1);
  const [yaw, pitch] = [camera.yaw, scene.flat ? 90 : camera.pitch].map((degrees) => degrees * Math.PI / 180);
  const spots = new Float32Array(points.length);
  for (let i = 0; i < points.length; i += 3) {
    const x = points[i], y = scene.flat ? -points[i + 1] : points[i + 1], z = points[i + 2];
    const away = x * Math.sin(yaw) + y * Math.cos(yaw);
    spots[i] = canvas.width / 2 + scale * (x * Math.cos(yaw) - y * Math.sin(yaw));
    spots[i + 1] = canvas.height / 2 - scale * (z * Math.cos(pitch) + away * Math.sin(pitch));
    spots[i + 2] = scale * (away * Math.cos(pitch) - z * Math.sin(pitch));
  }
  return spots;
}

function coloured(change) {
  const choice = byId("colour").value, colours = new Float32Array(mean.length);
  const [values, top] = choice === "change" ? [lengthsOf(change), 1.5 * mostVariation] : [variation, mostVariation];
  byId("scale").hidden = choice === "structure";
  byId("scale").lastElementChild.textContent = `${Number(top.toPrecision(2))} ${scene.unit}`;
  values.forEach((value, i) => {
    const place = Math.min(value / top, 0.999) * (RAMP.length - 1), low = Math.floor(place);
    const blend = (level, k) => level + (place - low) * (RAMP[low + 1][k] - level);
    colours.set(choice === "structure" ? PALETTE[structures[i] % PALETTE.length] : RAMP[low].map(blend), 3 * i);
  });
  return colours;
}

function draw() {
  waiting = false;
  const change = new Float32Array(mean.length);
  sliders.forEach(({ input, readout }, mode) => {
    const sd = input.valueAsNumber;
    readout.textContent = `${sd > 0 ? "+" : sd < 0 ? "−" : ""}${Math.abs(sd).toFixed(1)} SD`;
    if (sd) modes[mode].forEach((value, i) => { change[i] += sd * value; });
  });
  const points = scene.moves ? mean.map((value, i) => value + change[i]) : mean;
  // The picture may have fewer points than the model, so it gives only the ratio to the mean's true volume.
  volumesOf(points).forEach((volume, structure) => {
    const shown = scene.volumes[structure] * volume / meanVolumes[structure];
    volumeReadouts[structure].value = `${shown.toFixed(shown < 100 ? 2 : 0)} ${scene.volumeUnit}`;
  });
  // Twice the pixels, which the browser averages into smooth edges.
  [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((size) => 2 * size || 1);
  const paint = faces.length ? paintSurface : paintPoints;
  paint(canvas.getContext("2d"), projected(points), coloured(change), faces.length ? faces : lines);
}

function redraw() {
  if (!waiting) requestAnimationFrame(draw);
  waiting = true;
}

function move(right, down, zoom = 1) {
  if (!scene.flat) camera.yaw += right;
  camera.pitch = Math.max(-90, Math.min(90, camera.pitch + down));
  camera.zoom = Math.max(0.3, Math.min(8, camera.zoom * zoom));
  redraw();
}

canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
canvas.onpointermove = (event) => event.buttons && move(event.movementX / 2, event.movementY / 2);
canvas.onwheel = (event) => {
  if (document.activeElement !== canvas) return; // the reader is scrolling the page
  event.preventDefault();
  move(0, 0, event.deltaY < 0 ? 1.1 : 1 / 1.1);
};
canvas.onkeydown = (event) => {
  const steps = { ArrowLeft: [-10, 0], ArrowRight: [10, 0], ArrowUp: [0, -10], ArrowDown: [0, 10] };
  const step = { ...steps, "+": [0, 0, 1.1], "-": [0, 0, 1 / 1.1] }[event.key];
  if (!step || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  move(...step);
};
for (const button of byId("sides").children) {
  button.onclick = () => {
    [camera.yaw, camera.pitch] = button.dataset.turn.split(" ").map(Number);
    redraw();
  };
}
byId("reset").onclick = () => {
  for (const { input } of sliders) input.value = 0;
  redraw();
};
byId("colour").onchange = window.onresize = redraw;
byId("scale").firstElementChild.style.background = `linear-gradient(90deg, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
byId("sides").hidden = byId("hint").hidden = scene.flat;
if (!scene.moves) byId("colour").value = "change";
draw();
