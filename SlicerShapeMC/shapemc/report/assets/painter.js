"use strict";
// Draws surfaces, contours and points on a plain 2D canvas, because browsers in hospitals often have no WebGL.
//
// All arrays are flat, with three numbers for each point:
// - `screen` holds x and y in pixels, and the depth, which grows with the distance from the viewer.
// - `colours` holds red, green and blue, from 0 to 255.
// `faces` holds three point numbers for each triangle, and `lines` holds two for each segment.

// The lighting. These values were set by trial during development.
const LIGHT_DIRECTION = [0.3, 0.36, 0.883]; // A unit vector, from above and to the left of the viewer.
const AMBIENT_LIGHT = 0.36;
const DIFFUSE_LIGHT = 0.66;
const HIGHLIGHT_LEVEL = 22; // What the highlight adds to each of red, green and blue.
const HIGHLIGHT_EXPONENT = 24;

// A pixel that lies no further outside a triangle, in pixels, is inside it. This leaves no cracks.
const EDGE_TOLERANCE = 1e-6;
const OPAQUE = 255 << 24; // A pixel's four bytes are red, green, blue and opacity, from the lowest to the highest.

// The sizes of dots and lines, as shares of the canvas's height. Dots shrink with the square root of their number.
const MAX_DOT_RADIUS = 0.007;
const DOT_RADIUS_FACTOR = 0.2;
const LINE_WIDTH = 1 / 270;
const DOT_BRIGHTNESS = 0.8;
// A dot's opacity falls with its depth, which is measured in heights of the canvas.
const CENTRE_OPACITY = 0.85;
const OPACITY_PER_DEPTH = 2.5;
const MIN_OPACITY = 0.25;

/** Returns the value, limited to the range from `low` to `high`. */
function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/**
 * Draws triangles with Gouraud shading. A depth buffer keeps the nearest triangle at each pixel.
 * `facing` is 1 for a closed surface that faces outward, -1 for its mirror image, and 0 for an open surface.
 */
function paintSurface(context, screen, colours, faces, facing) {
  const { image, pixels, depths } = emptyBuffers(context);
  const shadedColours = shadeColours(colours, pointNormals(screen, faces));
  for (let face = 0; face < faces.length; face += 3) {
    const a = 3 * faces[face];
    const b = 3 * faces[face + 1];
    const c = 3 * faces[face + 2];
    const doubleArea =
      (screen[b] - screen[a]) * (screen[c + 1] - screen[a + 1]) -
      (screen[b + 1] - screen[a + 1]) * (screen[c] - screen[a]);
    // The far side of a closed surface is hidden. There the corners run clockwise on the screen.
    if (doubleArea !== 0 && facing * doubleArea <= 0) {
      paintTriangle(image.width, image.height, pixels, depths, screen, shadedColours, a, b, c, doubleArea);
    }
  }
  context.putImageData(image, 0, 0);
}

const buffersOfCanvas = new WeakMap();

/** Returns a transparent image, its pixels as one number each, and their depths. They are reused, which is faster. */
function emptyBuffers(context) {
  const { width, height } = context.canvas;
  let buffers = buffersOfCanvas.get(context.canvas);
  if (buffers?.image.width !== width || buffers.image.height !== height) {
    const image = context.createImageData(width, height);
    buffers = { image, pixels: new Int32Array(image.data.buffer), depths: new Float32Array(width * height) };
    buffersOfCanvas.set(context.canvas, buffers);
  }
  buffers.pixels.fill(0);
  buffers.depths.fill(Infinity);
  return buffers;
}

/** Returns a normal for each point: the sum of the cross products of its triangles. It is not of unit length. */
function pointNormals(screen, faces) {
  const normals = new Float32Array(screen.length);
  for (let face = 0; face < faces.length; face += 3) {
    const a = 3 * faces[face];
    const b = 3 * faces[face + 1];
    const c = 3 * faces[face + 2];
    for (let axis = 0; axis < 3; axis++) {
      // This is one component of the cross product (b - a) × (c - a).
      const u = (axis + 1) % 3;
      const v = (axis + 2) % 3;
      const component =
        (screen[b + u] - screen[a + u]) * (screen[c + v] - screen[a + v]) -
        (screen[b + v] - screen[a + v]) * (screen[c + u] - screen[a + u]);
      normals[a + axis] += component;
      normals[b + axis] += component;
      normals[c + axis] += component;
    }
  }
  return normals;
}

/** Returns the colours, dimmed by the angle between the surface and the light. Both sides of the surface are lit. */
function shadeColours(colours, normals) {
  const [lightX, lightY, lightZ] = LIGHT_DIRECTION;
  const shadedColours = new Float32Array(colours.length);
  for (let i = 0; i < colours.length; i += 3) {
    const x = normals[i];
    const y = normals[i + 1];
    const z = normals[i + 2];
    const cosine = Math.abs(lightX * x + lightY * y + lightZ * z) / (Math.hypot(x, y, z) || 1);
    const brightness = AMBIENT_LIGHT + DIFFUSE_LIGHT * cosine;
    const highlight = HIGHLIGHT_LEVEL * cosine ** HIGHLIGHT_EXPONENT;
    for (let channel = i; channel < i + 3; channel++) {
      shadedColours[channel] = clamp(colours[channel] * brightness + highlight, 1, 254);
    }
  }
  return shadedColours;
}

/** Fills one triangle, row by row. `a`, `b` and `c` are the offsets of its corners in `screen` and `colours`. */
function paintTriangle(width, height, pixels, depths, screen, colours, a, b, c, doubleArea) {
  const ax = screen[a];
  const ay = screen[a + 1];
  const top = Math.max(0, Math.ceil(Math.min(ay, screen[b + 1], screen[c + 1])));
  const bottom = Math.min(height - 1, Math.floor(Math.max(ay, screen[b + 1], screen[c + 1])));

  // The barycentric weights of b and c change by these amounts for one pixel to the right, and for one down.
  const bPerX = (screen[c + 1] - ay) / doubleArea;
  const bPerY = (ax - screen[c]) / doubleArea;
  const cPerX = (ay - screen[b + 1]) / doubleArea;
  const cPerY = (screen[b] - ax) / doubleArea;
  const depthStep = interpolatedChange(screen, a + 2, b + 2, c + 2, bPerX, cPerX);
  const redStep = interpolatedChange(colours, a, b, c, bPerX, cPerX);
  const greenStep = interpolatedChange(colours, a + 1, b + 1, c + 1, bPerX, cPerX);
  const blueStep = interpolatedChange(colours, a + 2, b + 2, c + 2, bPerX, cPerX);

  for (let y = top; y <= bottom; y++) {
    // The row's pixels are those between the places where the triangle's edges cross it.
    let left = Infinity;
    let right = -Infinity;
    for (let edge = 0; edge < 3; edge++) {
      const start = edge === 0 ? a : edge === 1 ? b : c;
      const end = edge === 0 ? b : edge === 1 ? c : a;
      const fraction = (y - screen[start + 1]) / (screen[end + 1] - screen[start + 1]);
      if (fraction >= 0 && fraction <= 1) {
        const crossing = screen[start] + fraction * (screen[end] - screen[start]);
        left = Math.min(left, crossing);
        right = Math.max(right, crossing);
      }
    }
    const first = Math.max(0, Math.ceil(left - EDGE_TOLERANCE));
    const last = Math.min(width - 1, Math.floor(right + EDGE_TOLERANCE));
    if (first > last) {
      continue;
    }

    const weightB = (first - ax) * bPerX + (y - ay) * bPerY;
    const weightC = (first - ax) * cPerX + (y - ay) * cPerY;
    let depth = screen[a + 2] + interpolatedChange(screen, a + 2, b + 2, c + 2, weightB, weightC);
    let red = colours[a] + interpolatedChange(colours, a, b, c, weightB, weightC);
    let green = colours[a + 1] + interpolatedChange(colours, a + 1, b + 1, c + 1, weightB, weightC);
    let blue = colours[a + 2] + interpolatedChange(colours, a + 2, b + 2, c + 2, weightB, weightC);
    const lastPixel = (y * width + last) | 0;
    for (let pixel = (y * width + first) | 0; pixel <= lastPixel; pixel++) {
      if (depth < depths[pixel]) {
        depths[pixel] = depth;
        pixels[pixel] = OPAQUE | (blue << 16) | (green << 8) | red;
      }
      depth += depthStep;
      red += redStep;
      green += greenStep;
      blue += blueStep;
    }
  }
}

/** Returns how much the value differs from that at `a`, where `b` and `c` have these barycentric weights. */
function interpolatedChange(values, a, b, c, weightB, weightC) {
  return weightB * (values[b] - values[a]) + weightC * (values[c] - values[a]);
}

/** Draws the segments of contours, and then a dot for each point, from the farthest to the nearest. */
function paintPoints(context, screen, colours, lines) {
  const { width, height } = context.canvas;
  context.clearRect(0, 0, width, height);

  context.lineWidth = height * LINE_WIDTH;
  for (let line = 0; line < lines.length; line += 2) {
    const a = 3 * lines[line];
    const b = 3 * lines[line + 1];
    context.strokeStyle = dotColour(colours, a);
    context.beginPath();
    context.moveTo(screen[a], screen[a + 1]);
    context.lineTo(screen[b], screen[b + 1]);
    context.stroke();
  }

  const pointCount = screen.length / 3;
  const radius = height * Math.min(MAX_DOT_RADIUS, DOT_RADIUS_FACTOR / Math.sqrt(pointCount));
  const offsets = Array.from({ length: pointCount }, (_, point) => 3 * point);
  offsets.sort((a, b) => screen[b + 2] - screen[a + 2]);
  for (const i of offsets) {
    context.globalAlpha = clamp(CENTRE_OPACITY - (OPACITY_PER_DEPTH * screen[i + 2]) / height, MIN_OPACITY, 1);
    context.fillStyle = dotColour(colours, i);
    context.beginPath();
    context.arc(screen[i], screen[i + 1], radius, 0, 2 * Math.PI);
    context.fill();
  }
  context.globalAlpha = 1;
}

/** Returns the CSS colour of the point at this offset. It is darkened, so that pale colours show. */
function dotColour(colours, offset) {
  const levels = colours.subarray(offset, offset + 3).map((level) => DOT_BRIGHTNESS * level);
  return `rgb(${levels.join()})`;
}
