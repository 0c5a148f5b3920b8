
// The model that page.py writes into the page, and the colours of its points.
//
// Points are in LPS. Arrays of points and of vectors are flat, with three numbers for each point. A "change" is such an
// array of vectors from the mean. A "colouring" has `colours` for the points, and a legend: either `keys`, which are
// pairs of a text and a colour, or a `scale` with its `low` and `high` texts.

// Red, green and blue, from 0 to 255.
const STRUCTURE_COLOURS = [
  [110, 170, 220],
  [235, 165, 110],
  [120, 195, 160],
  [205, 150, 195],
  [220, 205, 115],
  [165, 170, 180],
];
const SIZE_SCALE = [
  [222, 232, 242],
  [250, 215, 120],
  [235, 130, 60],
  [165, 30, 50],
];

const scene = JSON.parse(byId("scene").textContent);
const mean = decodeArray(scene.points);
const variation = decodeArray(scene.variation);
const structureOfPoint = decodeArray(scene.structures);
const faces = Int32Array.from(decodeArray(scene.faces));
const lines = Int32Array.from(decodeArray(scene.lines));
const positiveDirections = scene.positiveDirections && decodeArray(scene.positiveDirections);
const maxVariation = largestSize(variation);
const isClosedSurface = scene.volumes.length > 0;

function byId(id) {
  return document.getElementById(id);
}

/** Adds a new element with these properties to the end of `parent`, and returns it. */
function addElement(parent, tag, properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  return parent.appendChild(element);
}

function decodeBytes(base64) {
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

/** Returns the values that page.py encoded as 16-bit multiples of a step. */
function decodeArray({ base64, step }) {
  return Float32Array.from(new Int16Array(decodeBytes(base64).buffer), (multiple) => multiple * step);
}

/** Returns 0 or 1 for each point, from one bit for each. */
function decodeFlags(base64) {
  const bytes = decodeBytes(base64);
  return variation.map((_, point) => (bytes[point >> 3] >> (7 - (point & 7))) & 1);
}

function largestSize(values) {
  return values.reduce((largest, value) => Math.max(largest, Math.abs(value)), 0);
}

/** Returns the dot product of the two vectors at each point. */
function dotProducts(a, b) {
  return variation.map((_, p) => a[3 * p] * b[3 * p] + a[3 * p + 1] * b[3 * p + 1] + a[3 * p + 2] * b[3 * p + 2]);
}

function vectorLengths(vectors) {
  return dotProducts(vectors, vectors).map(Math.sqrt);
}

/** Returns the mean plus a change. A model of intensities does not move, and gives the mean. */
function movedPoints(change) {
  return scene.moves ? mean.map((value, i) => value + change[i]) : mean;
}

// The colourings.

/** Returns the colours that a function of the point's number gives. */
function pointColours(colourOfPoint) {
  const colours = new Float32Array(mean.length);
  variation.forEach((_, point) => colours.set(colourOfPoint(point), 3 * point));
  return colours;
}

function structureColour(structure) {
  return STRUCTURE_COLOURS[structure % STRUCTURE_COLOURS.length];
}

/** Returns the colourings of a change that suit this model, by their names in the colour menu. */
function changeColourings() {
  const colourings = { "Distance from the mean": ({ change }) => sizeColouring(vectorLengths(change)) };
  if (positiveDirections) {
    const [negative, positive] = scene.signWords;
    const name = `${negative[0].toUpperCase()}${negative.slice(1)} or ${positive}`;
    colourings[name] = ({ change }) => signedColouring(dotProducts(change, positiveDirections));
  }
  return colourings;
}

function sizeColouring(sizes) {
  const limit = scaleLimit(sizes);
  const colours = pointColours((point) => scaleColour(SIZE_SCALE, sizes[point] / limit));
  return { colours, scale: SIZE_SCALE, low: "0", high: `${limit} ${scene.unit}` };
}

function signedColouring(values) {
  const limit = scaleLimit(values);
  const scale = scene.colours.signed;
  const colours = pointColours((point) => scaleColour(scale, (1 + values[point] / limit) / 2));
  const [low, high] = scene.signWords.map((word) => `${limit} ${scene.unit} ${word}`);
  return { colours, scale, low, high };
}

/** Returns the end of a colour scale, rounded up to two digits. It holds every value, and small changes stay pale. */
function scaleLimit(values) {
  const largest = Math.max(largestSize(values), maxVariation) || 1;
  const step = 10 ** (Math.floor(Math.log10(largest)) - 1);
  return Number((Math.ceil(largest / step) * step).toPrecision(2));
}

/** Returns the colour at a share of a scale, from 0 to 1, by linear interpolation. */
function scaleColour(scale, share) {
  const position = clamp(share, 0, 1) * (scale.length - 1);
  const index = Math.min(Math.floor(position), scale.length - 2);
  const lower = scale[index];
  const upper = scale[index + 1];
  return lower.map((level, channel) => level + (position - index) * (upper[channel] - level));
}
