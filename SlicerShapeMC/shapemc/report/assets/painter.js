"use strict";
// Draws on a plain canvas, since hospital browsers often have no WebGL.
// `spots` hold x and y in pixels and the depth of each point, and `colours` its red, green and blue.

/** Colours dimmed by the slope of the surface against a light near the eye. Both sides are lit. */
function lit(spots, colours, faces) {
  const normals = new Float32Array(spots.length);
  for (let f = 0; f < faces.length; f += 3) {
    const a = 3 * faces[f], b = 3 * faces[f + 1], c = 3 * faces[f + 2];
    for (let axis = 0; axis < 3; axis++) {
      const u = (axis + 1) % 3, v = (axis + 2) % 3;
      const part = (spots[b + u] - spots[a + u]) * (spots[c + v] - spots[a + v])
                 - (spots[b + v] - spots[a + v]) * (spots[c + u] - spots[a + u]);
      normals[a + axis] += part;
      normals[b + axis] += part;
      normals[c + axis] += part;
    }
  }
  const shaded = new Float32Array(spots.length);
  for (let i = 0; i < spots.length; i += 3) {
    const x = normals[i], y = normals[i + 1], z = normals[i + 2];
    const facing = Math.abs(0.3 * x + 0.36 * y + 0.883 * z) / (Math.hypot(x, y, z) || 1);
    for (let k = i; k < i + 3; k++) shaded[k] = colours[k] * (0.36 + 0.66 * facing) + 22 * facing ** 24;
  }
  return shaded;
}

/** Smoothly shaded triangles, of which a depth buffer keeps the nearest at each pixel. */
function paintSurface(context, spots, colours, faces) {
  const { width, height } = context.canvas;
  const image = context.createImageData(width, height), pixels = image.data;
  const depths = new Float32Array(width * height).fill(Infinity), shades = lit(spots, colours, faces);
  for (let f = 0; f < faces.length; f += 3) {
    const a = 3 * faces[f], b = 3 * faces[f + 1], c = 3 * faces[f + 2];
    const ax = spots[a], ay = spots[a + 1], bx = spots[b], by = spots[b + 1], cx = spots[c], cy = spots[c + 1];
    const area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax);
    if (!area) continue;
    const left = Math.max(0, Math.ceil(Math.min(ax, bx, cx))), right = Math.min(width - 1, Math.max(ax, bx, cx));
    const top = Math.max(0, Math.ceil(Math.min(ay, by, cy))), bottom = Math.min(height - 1, Math.max(ay, by, cy));
    for (let y = top; y <= bottom; y++) {
      for (let x = left; x <= right; x++) {
        const u = ((bx - x) * (cy - y) - (by - y) * (cx - x)) / area;
        const v = ((cx - x) * (ay - y) - (cy - y) * (ax - x)) / area;
        const w = 1 - u - v, pixel = y * width + x;
        if (u < -1e-6 || v < -1e-6 || w < -1e-6) continue;
        const depth = u * spots[a + 2] + v * spots[b + 2] + w * spots[c + 2];
        if (depth >= depths[pixel]) continue;
        depths[pixel] = depth;
        for (let k = 0; k < 3; k++) pixels[4 * pixel + k] = u * shades[a + k] + v * shades[b + k] + w * shades[c + k];
        pixels[4 * pixel + 3] = 255;
      }
    }
  }
  context.putImageData(image, 0, 0);
}

/** Contours, and dots from the farthest to the nearest. Far dots are paler. */
function paintPoints(context, spots, colours, lines) {
  const { width, height } = context.canvas, count = spots.length / 3;
  const radius = height * Math.min(0.007, 0.2 / Math.sqrt(count));
  const ink = (i) => `rgb(${colours.subarray(i, i + 3).map((value) => 0.8 * value).join()})`;
  context.clearRect(0, 0, width, height);
  context.lineWidth = height / 270;
  for (let e = 0; e < lines.length; e += 2) {
    const a = 3 * lines[e], b = 3 * lines[e + 1];
    context.strokeStyle = ink(a);
    context.beginPath();
    context.moveTo(spots[a], spots[a + 1]);
    context.lineTo(spots[b], spots[b + 1]);
    context.stroke();
  }
  for (const i of Array.from({ length: count }, (_, point) => 3 * point).sort((a, b) => spots[b + 2] - spots[a + 2])) {
    context.globalAlpha = Math.min(1, Math.max(0.25, 0.85 - 2.5 * spots[i + 2] / height));
    context.fillStyle = ink(i);
    context.beginPath();
    context.arc(spots[i], spots[i + 1], radius, 0, 2 * Math.PI);
    context.fill();
  }
  context.globalAlpha = 1;
}
