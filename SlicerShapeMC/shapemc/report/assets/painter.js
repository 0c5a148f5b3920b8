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

// A pixel whose barycentric coordinates are no further below zero is inside the triangle. This leaves no cracks.
const EDGE_TOLERANCE = 1e-6;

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

/** Draws triangles with Gouraud shading. A depth buffer keeps the nearest triangle at each pixel. */
function paintSurface(context, screen, colours, faces) {
  const { width, height } = context.canvas;
  const image = context.createImageData(width, height);
  const depthBuffer = new Float32Array(width * height).fill(Infinity);
  const shadedColours = shadeColours(colours, pointNormals(screen, faces));
  for (let face = 0; face < faces.length; face += 3) {
    const a = 3 * faces[face];
    const b = 3 * faces[face + 1];
    const c = 3 * faces[face + 2];
    paintTriangle(image, depthBuffer, screen, shadedColours, a, b, c);
  }
  context.putImageData(image, 0, 0);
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
      shadedColours[channel] = colours[channel] * brightness + highlight;
    }
  }
  return shadedColours;
}

/** Fills the pixels of one triangle. `a`, `b` and `c` are the offsets of its corners in `screen` and `colours`. */
function paintTriangle(image, depthBuffer, screen, colours, a, b, c) {
  const ax = screen[a];
  const ay = screen[a + 1];
  const bx = screen[b];
  const by = screen[b + 1];
  const cx = screen[c];
  const cy = screen[c + 1];
  const doubleArea = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax);
  if (!doubleArea) {
    return;
  }

  const { width, height, data: pixels } = image;
  const left = Math.max(0, Math.ceil(Math.min(ax, bx, cx)));
  const right = Math.min(width - 1, Math.max(ax, bx, cx));
  const top = Math.max(0, Math.ceil(Math.min(ay, by, cy)));
  const bottom = Math.min(height - 1, Math.max(ay, by, cy));
  for (let y = top; y <= bottom; y++) {
    for (let x = left; x <= right; x++) {
      // These are the barycentric coordinates of the pixel.
      const weightA = ((bx - x) * (cy - y) - (by - y) * (cx - x)) / doubleArea;
      const weightB = ((cx - x) * (ay - y) - (cy - y) * (ax - x)) / doubleArea;
      const weightC = 1 - weightA - weightB;
      if (weightA < -EDGE_TOLERANCE || weightB < -EDGE_TOLERANCE || weightC < -EDGE_TOLERANCE) {
        continue;
      }
      const pixel = y * width + x;
      const depth = weightA * screen[a + 2] + weightB * screen[b + 2] + weightC * screen[c + 2];
      if (depth >= depthBuffer[pixel]) {
        continue;
      }
      depthBuffer[pixel] = depth;
      for (let channel = 0; channel < 3; channel++) {
        pixels[4 * pixel + channel] =
          weightA * colours[a + channel] + weightB * colours[b + channel] + weightC * colours[c + channel];
      }
      pixels[4 * pixel + 3] = 255;
    }
  }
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
