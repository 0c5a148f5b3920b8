// The sliders, the volumes and the camera of the report's picture. painter.js, which comes first, does the drawing.
//
// `scene` is the object that page.py writes into the page. Its points are in LPS, and the camera starts in front of
// the patient. Arrays of points and of vectors are flat, with three numbers for each point.

// Red, green and blue, from 0 to 255.
const STRUCTURE_COLOURS = [
  [110, 170, 220],
  [235, 165, 110],
  [120, 195, 160],
  [205, 150, 195],
  [220, 205, 115],
  [165, 170, 180],
];
const COLOUR_SCALE = [
  [222, 232, 242],
  [250, 215, 120],
  [235, 130, 60],
  [165, 30, 50],
];
const CHANGE_SCALE_IN_VARIATIONS = 1.5; // The scale of the change ends at this many times the largest variation.

const SLIDER_LIMIT = 3; // standard deviations
const SLIDER_STEP = 0.1; // standard deviations

const MODEL_RADIUS_ON_CANVAS = 0.52; // As a share of the canvas's shorter side, before any zoom.
const SUPERSAMPLING = 2; // The canvas has this many pixels for each one on the page, which gives smooth edges.
const DEGREES_PER_PIXEL = 0.5;
const DEGREES_PER_KEY = 10;
const ZOOM_STEP = 1.1;
const MIN_ZOOM = 0.3;
const MAX_ZOOM = 8;

const canvas = byId("view");
const scene = JSON.parse(byId("scene").textContent);
const mean = decodeArray(scene.points);
const modes = scene.modes.map(decodeArray);
const variation = decodeArray(scene.variation);
const structureOfPoint = decodeArray(scene.structures);
const faces = Int32Array.from(decodeArray(scene.faces));
const lines = Int32Array.from(decodeArray(scene.lines));

const maxVariation = maximum(variation);
const meanVolumes = signedVolumes(mean);
const modelRadius = findModelRadius();
const camera = { yaw: 0, pitch: 0, zoom: 1 }; // The angles are in degrees.
let isDrawScheduled = false;

const sliders = scene.shares.map(addSlider);
const volumeReadouts = scene.volumes.map((_, structure) => addVolumeReadout(structure));
connectControls();
draw();

// The model.

/** Returns the values that page.py encoded as 16-bit multiples of a step. */
function decodeArray({ base64, step }) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return Float32Array.from(new Int16Array(bytes.buffer), (multiple) => multiple * step);
}

function maximum(values) {
  return values.reduce((a, b) => Math.max(a, b), 0);
}

/** Returns the length of each point's vector. */
function vectorLengths(vectors) {
  return variation.map((_, point) => Math.hypot(...vectors.subarray(3 * point, 3 * point + 3)));
}

/** Returns the mean plus a change. A model of intensities does not move, and gives the mean. */
function movedPoints(change) {
  return scene.moves ? mean.map((value, i) => value + change[i]) : mean;
}

/** Returns the radius of a sphere that holds the model with its first mode at either end of the slider. */
function findModelRadius() {
  const radii = [-SLIDER_LIMIT, SLIDER_LIMIT].map((deviations) => {
    const points = movedPoints(modes[0].map((value) => deviations * value));
    return maximum(vectorLengths(points));
  });
  return maximum(radii) || 1;
}

/** Returns six times the signed volume of each structure, by the divergence theorem. */
function signedVolumes(points) {
  const volumes = scene.volumes.map(() => 0);
  if (volumes.length === 0) {
    return volumes;
  }
  for (let face = 0; face < faces.length; face += 3) {
    const a = 3 * faces[face];
    const b = 3 * faces[face + 1];
    const c = 3 * faces[face + 2];
    const tripleProduct =
      points[a] * (points[b + 1] * points[c + 2] - points[b + 2] * points[c + 1]) +
      points[a + 1] * (points[b + 2] * points[c] - points[b] * points[c + 2]) +
      points[a + 2] * (points[b] * points[c + 1] - points[b + 1] * points[c]);
    volumes[structureOfPoint[faces[face]]] += tripleProduct;
  }
  return volumes;
}

// The controls.

function byId(id) {
  return document.getElementById(id);
}

/** Adds a new element with these properties to the end of `parent`, and returns it. */
function addElement(parent, tag, properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  return parent.appendChild(element);
}

/** Adds the slider of a mode that holds `percentage` of the variance. Returns its input and the text of its value. */
function addSlider(percentage, mode) {
  const label = addElement(byId("sliders"), "label");
  const row = addElement(label, "span", { className: "row" });
  addElement(row, "span", { textContent: `Mode ${mode + 1}` });
  addElement(row, "small", { textContent: `${percentage.toFixed(percentage < 10 ? 1 : 0)}% of variance` });
  const readout = addElement(row, "span");
  const input = addElement(label, "input", {
    type: "range",
    min: -SLIDER_LIMIT,
    max: SLIDER_LIMIT,
    step: SLIDER_STEP,
    value: 0,
    oninput: scheduleDraw,
  });
  return { input, readout };
}

/** Adds a row for the volume of a structure, and returns the element that shows the number. */
function addVolumeReadout(structure) {
  const row = addElement(byId("volumes"), "div", { className: "row" });
  const name = addElement(row, "span");
  if (scene.volumes.length > 1) {
    addElement(name, "i").style.background = `rgb(${structureColour(structure)})`;
    name.append(`Volume, ${scene.names[structure]}`);
  } else {
    name.append("Volume");
  }
  return addElement(row, "output");
}

function connectControls() {
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = onPointerMove;
  canvas.onwheel = onWheel;
  canvas.onkeydown = onKeyDown;
  for (const button of byId("sides").children) {
    button.onclick = () => {
      camera.yaw = Number(button.dataset.yaw);
      camera.pitch = Number(button.dataset.pitch);
      scheduleDraw();
    };
  }
  byId("reset").onclick = resetSliders;
  byId("colour").onchange = scheduleDraw;
  window.onresize = scheduleDraw;

  const gradientStops = COLOUR_SCALE.map((colour) => `rgb(${colour})`);
  byId("scale").firstElementChild.style.background = `linear-gradient(90deg, ${gradientStops})`;
  byId("sides").hidden = scene.flat;
  byId("hint").hidden = scene.flat;
  if (!scene.moves) {
    byId("colour").value = "change";
  }
}

function resetSliders() {
  for (const { input } of sliders) {
    input.value = 0;
  }
  scheduleDraw();
}

function onPointerMove(event) {
  if (event.buttons) {
    rotateCamera(DEGREES_PER_PIXEL * event.movementX, DEGREES_PER_PIXEL * event.movementY);
  }
}

function onWheel(event) {
  // Until the picture has been clicked, the wheel scrolls the page.
  if (document.activeElement === canvas) {
    event.preventDefault();
    zoomCamera(event.deltaY < 0 ? ZOOM_STEP : 1 / ZOOM_STEP);
  }
}

function onKeyDown(event) {
  const actions = {
    ArrowLeft: () => rotateCamera(-DEGREES_PER_KEY, 0),
    ArrowRight: () => rotateCamera(DEGREES_PER_KEY, 0),
    ArrowUp: () => rotateCamera(0, -DEGREES_PER_KEY),
    ArrowDown: () => rotateCamera(0, DEGREES_PER_KEY),
    "+": () => zoomCamera(ZOOM_STEP),
    "-": () => zoomCamera(1 / ZOOM_STEP),
  };
  const action = actions[event.key];
  const isBrowserShortcut = event.ctrlKey || event.metaKey || event.altKey;
  if (action && !isBrowserShortcut) {
    event.preventDefault();
    action();
  }
}

/** Rotates the view by these angles in degrees. A flat model is not rotated. */
function rotateCamera(yaw, pitch) {
  if (!scene.flat) {
    camera.yaw += yaw;
    camera.pitch = clamp(camera.pitch + pitch, -90, 90);
    scheduleDraw();
  }
}

function zoomCamera(factor) {
  camera.zoom = clamp(camera.zoom * factor, MIN_ZOOM, MAX_ZOOM);
  scheduleDraw();
}

// The picture.

/** Draws once before the browser's next frame, however often this is called until then. */
function scheduleDraw() {
  if (!isDrawScheduled) {
    isDrawScheduled = true;
    requestAnimationFrame(draw);
  }
}

/** Draws the instance that the sliders give, and shows its coefficients and its volumes. */
function draw() {
  isDrawScheduled = false;
  const change = new Float32Array(mean.length);
  sliders.forEach(({ input, readout }, mode) => {
    const deviations = input.valueAsNumber;
    readout.textContent = formatDeviations(deviations);
    if (deviations !== 0) {
      modes[mode].forEach((value, i) => {
        change[i] += deviations * value;
      });
    }
  });
  const points = movedPoints(change);
  showVolumes(points);

  canvas.width = SUPERSAMPLING * canvas.clientWidth || 1;
  canvas.height = SUPERSAMPLING * canvas.clientHeight || 1;
  const context = canvas.getContext("2d");
  const screen = projectPoints(points);
  const colours = colourPoints(change);
  if (faces.length > 0) {
    paintSurface(context, screen, colours, faces);
  } else {
    paintPoints(context, screen, colours, lines);
  }
}

function formatDeviations(deviations) {
  const size = `${Math.abs(deviations).toFixed(1)} SD`;
  if (deviations === 0) {
    return size;
  }
  return deviations > 0 ? `+${size}` : `−${size}`;
}

function showVolumes(points) {
  // The picture may have fewer points than the model, so it gives only the ratio to the true volume of the mean.
  signedVolumes(points).forEach((signedVolume, structure) => {
    const volume = (scene.volumes[structure] * signedVolume) / meanVolumes[structure];
    volumeReadouts[structure].value = `${volume.toFixed(volume < 100 ? 2 : 0)} ${scene.volumeUnit}`;
  });
}

/** Returns each point's x and y on the canvas and its depth, all in pixels, by an orthographic projection. */
function projectPoints(points) {
  const scale = (MODEL_RADIUS_ON_CANVAS * camera.zoom * Math.min(canvas.width, canvas.height)) / modelRadius;
  // A flat model is seen from above and with y pointing down, as images are.
  const yaw = (camera.yaw * Math.PI) / 180;
  const pitch = ((scene.flat ? 90 : camera.pitch) * Math.PI) / 180;
  const screen = new Float32Array(points.length);
  for (let i = 0; i < points.length; i += 3) {
    const x = points[i];
    const y = scene.flat ? -points[i + 1] : points[i + 1];
    const z = points[i + 2];
    // Rotate about the patient's long axis by the yaw, and then about the screen's horizontal axis by the pitch.
    const right = x * Math.cos(yaw) - y * Math.sin(yaw);
    const away = x * Math.sin(yaw) + y * Math.cos(yaw);
    const up = z * Math.cos(pitch) + away * Math.sin(pitch);
    const depth = away * Math.cos(pitch) - z * Math.sin(pitch);
    screen[i] = canvas.width / 2 + scale * right;
    screen[i + 1] = canvas.height / 2 - scale * up;
    screen[i + 2] = scale * depth;
  }
  return screen;
}

/** Returns the colour of each point for the choice in the colour menu, and updates the colour scale's legend. */
function colourPoints(change) {
  const choice = byId("colour").value;
  const values = choice === "change" ? vectorLengths(change) : variation;
  const maxValue = choice === "change" ? CHANGE_SCALE_IN_VARIATIONS * maxVariation : maxVariation;
  byId("scale").hidden = choice === "structure";
  byId("scale").lastElementChild.textContent = `${Number(maxValue.toPrecision(2))} ${scene.unit}`;

  const colours = new Float32Array(mean.length);
  values.forEach((value, point) => {
    const colour = choice === "structure" ? structureColour(structureOfPoint[point]) : scaleColour(value / maxValue);
    colours.set(colour, 3 * point);
  });
  return colours;
}

function structureColour(structure) {
  return STRUCTURE_COLOURS[structure % STRUCTURE_COLOURS.length];
}

/** Returns the colour at a share of the colour scale, from 0 to 1, by linear interpolation. */
function scaleColour(share) {
  const position = Math.min(share, 1) * (COLOUR_SCALE.length - 1);
  const index = Math.min(Math.floor(position), COLOUR_SCALE.length - 2);
  const lower = COLOUR_SCALE[index];
  const upper = COLOUR_SCALE[index + 1];
  return lower.map((level, channel) => level + (position - index) * (upper[channel] - level));
}
