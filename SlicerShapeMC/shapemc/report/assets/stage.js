
// A picture of one shape, with its camera, its buttons, its orientation letters and its legend (see stage.html).
//
// A "shape" has a `change` from the mean, and `isMirrored` if it must be reflected from left to right.

const RADIUS_ON_CANVAS = 0.52; // The stage's radius as a share of the canvas's shorter side, before any zoom.
const SUPERSAMPLING = 2; // The canvas has this many pixels for each one on the page, which gives smooth edges.
const DEGREES_PER_PIXEL = 0.5;
const DEGREES_PER_KEY = 10;
const ZOOM_PER_STEP = 1.1;
const ZOOM_PER_BUTTON = 1.3;
const MIN_ZOOM = 0.3;
const MAX_ZOOM = 8;

const AXIS_LETTERS = ["RL", "AP", "IS"]; // towards the negative and the positive end of x, y and z
const MIN_LETTER_COSINE = 0.38; // A direction gets the letter of each axis that is within 67.5° of it.

/** Returns the yaw and the pitch in degrees of one of `scene.views`. */
function anglesOfView({ right, up }) {
  const yaw = Math.atan2(-right[1], right[0]);
  const pitch = Math.atan2(up[0] * Math.sin(yaw) + up[1] * Math.cos(yaw), up[2]);
  return { yaw: (180 * yaw) / Math.PI, pitch: (180 * pitch) / Math.PI };
}

/** Returns the LPS directions that point right, up and away. The yaw is about the patient's long axis. */
function cameraAxes(camera) {
  if (scene.flat) {
    return { right: [1, 0, 0], up: [0, -1, 0], away: [0, 0, 1] }; // as images are seen
  }
  const [yaw, pitch] = [camera.yaw, camera.pitch].map((degrees) => (degrees * Math.PI) / 180);
  return {
    right: [Math.cos(yaw), -Math.sin(yaw), 0],
    up: [Math.sin(yaw) * Math.sin(pitch), Math.cos(yaw) * Math.sin(pitch), Math.cos(pitch)],
    away: [Math.sin(yaw) * Math.cos(pitch), Math.cos(yaw) * Math.cos(pitch), -Math.sin(pitch)],
  };
}

/** Returns letters such as "L" or "LA" for an LPS unit vector, with that of the nearest axis first. */
function directionLetters(direction) {
  const axes = [0, 1, 2].filter((axis) => Math.abs(direction[axis]) > MIN_LETTER_COSINE);
  axes.sort((a, b) => Math.abs(direction[b]) - Math.abs(direction[a]));
  return axes.map((axis) => AXIS_LETTERS[axis][direction[axis] > 0 ? 1 : 0]).join("");
}

/** Draws a shape on a canvas by an orthographic projection. `radius` is the length that fills half of the canvas. */
function paintShape(canvas, shape, colours, camera, radius) {
  const side = Math.min(canvas.width, canvas.height);
  const scale = (RADIUS_ON_CANVAS * camera.zoom * side) / radius;
  const { right, up, away } = cameraAxes(camera);
  const points = movedPoints(shape.change);
  const reflection = shape.isMirrored ? -1 : 1;
  const screen = new Float32Array(points.length);
  for (let i = 0; i < points.length; i += 3) {
    const x = scale * points[i] * reflection;
    const y = scale * points[i + 1];
    const z = scale * points[i + 2];
    screen[i] = canvas.width / 2 + camera.shiftX * side + right[0] * x + right[1] * y + right[2] * z;
    screen[i + 1] = canvas.height / 2 + camera.shiftY * side - (up[0] * x + up[1] * y + up[2] * z);
    screen[i + 2] = away[0] * x + away[1] * y + away[2] * z;
  }
  const context = canvas.getContext("2d", { willReadFrequently: true });
  if (faces.length > 0) {
    paintSurface(context, screen, colours, faces, isClosedSurface ? reflection : 0);
  } else {
    paintPoints(context, screen, colours, lines);
  }
}

/** Returns a camera that looks along one of `scene.views`. Its shifts are shares of the canvas's shorter side. */
function cameraOfView(view) {
  return { ...anglesOfView(view), zoom: 1, shiftX: 0, shiftY: 0 };
}

class Stage {
  /** `colourings` has a function from a shape to its colouring, for each name in the colour menu. */
  constructor(element, colourings) {
    this.element = element;
    this.colourings = colourings;
    this.canvas = element.querySelector("canvas");
    this.menu = element.querySelector("select");
    this.shape = null;
    this.radius = 1;
    this.homeView = scene.views[0];
    this.camera = cameraOfView(this.homeView);
    this.onReset = () => {};
    this.pointers = new Map(); // The last position of each finger or pressed mouse.
    this.isDrawScheduled = false;
    this.connectButtons();
    this.connectCanvas();
  }

  connectButtons() {
    const find = (selector) => this.element.querySelector(selector);
    for (const view of scene.flat ? [] : scene.views) {
      const onclick = () => this.setCamera({ ...this.camera, ...anglesOfView(view) });
      addElement(find(".views"), "button", { textContent: view.name, onclick });
    }
    for (const name of Object.keys(this.colourings)) {
      addElement(this.menu, "option", { textContent: name });
    }
    this.menu.onchange = () => this.scheduleDraw();
    find(".zoom-in").onclick = () => this.zoom(ZOOM_PER_BUTTON);
    find(".zoom-out").onclick = () => this.zoom(1 / ZOOM_PER_BUTTON);
    find(".reset").onclick = () => {
      this.setCamera(cameraOfView(this.homeView));
      this.onReset();
    };
    find(".letters").hidden = scene.flat;
  }

  connectCanvas() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.pointers.set(event.pointerId, event);
    };
    canvas.onpointerup = (event) => this.pointers.delete(event.pointerId);
    canvas.onpointercancel = canvas.onpointerup;
    canvas.onpointermove = (event) => this.onPointerMove(event);
    canvas.onkeydown = (event) => this.onKeyDown(event);
    canvas.onwheel = (event) => {
      // Until the picture has been clicked, the wheel scrolls the page.
      if (document.activeElement === canvas) {
        event.preventDefault();
        this.zoom(event.deltaY < 0 ? ZOOM_PER_STEP : 1 / ZOOM_PER_STEP);
      }
    };
    window.addEventListener("resize", () => this.scheduleDraw());
  }

  /** One finger or the mouse rotates the shape. Two fingers zoom and move it, and so does the mouse with Shift. */
  onPointerMove(event) {
    const last = this.pointers.get(event.pointerId);
    if (!last) {
      return;
    }
    this.pointers.set(event.pointerId, event);
    const right = event.clientX - last.clientX;
    const down = event.clientY - last.clientY;
    const other = [...this.pointers.values()].find((pointer) => pointer.pointerId !== event.pointerId);
    if (other) {
      const distance = ({ clientX, clientY }) => Math.hypot(clientX - other.clientX, clientY - other.clientY) || 1;
      this.zoom(distance(event) / distance(last));
      this.shift(right / 2, down / 2);
    } else if (event.shiftKey || scene.flat) {
      this.shift(right, down);
    } else {
      this.rotate(DEGREES_PER_PIXEL * right, DEGREES_PER_PIXEL * down);
    }
  }

  onKeyDown(event) {
    const actions = {
      ArrowLeft: () => this.rotate(-DEGREES_PER_KEY, 0),
      ArrowRight: () => this.rotate(DEGREES_PER_KEY, 0),
      ArrowUp: () => this.rotate(0, -DEGREES_PER_KEY),
      ArrowDown: () => this.rotate(0, DEGREES_PER_KEY),
      "+": () => this.zoom(ZOOM_PER_STEP),
      "-": () => this.zoom(1 / ZOOM_PER_STEP),
    };
    const action = actions[event.key];
    const isBrowserShortcut = event.ctrlKey || event.metaKey || event.altKey;
    if (action && !isBrowserShortcut) {
      event.preventDefault();
      action();
    }
  }

  /** Rotates the view by these angles in degrees. */
  rotate(yaw, pitch) {
    const { camera } = this;
    this.setCamera({ ...camera, yaw: camera.yaw + yaw, pitch: clamp(camera.pitch + pitch, -90, 90) });
  }

  /** Zooms about the middle of the canvas. */
  zoom(factor) {
    const { camera } = this;
    const zoom = clamp(camera.zoom * factor, MIN_ZOOM, MAX_ZOOM);
    const growth = zoom / camera.zoom;
    this.setCamera({ ...camera, zoom, shiftX: growth * camera.shiftX, shiftY: growth * camera.shiftY });
  }

  /** Moves the shape by these numbers of the page's pixels. */
  shift(right, down) {
    const { camera, canvas } = this;
    const side = Math.min(canvas.clientWidth, canvas.clientHeight);
    this.setCamera({ ...camera, shiftX: camera.shiftX + right / side, shiftY: camera.shiftY + down / side });
  }

  setCamera(camera) {
    this.camera = camera;
    this.scheduleDraw();
  }

  show(shape) {
    this.shape = shape;
    this.scheduleDraw();
  }

  /** Draws once before the browser's next frame, however often this is called until then. */
  scheduleDraw() {
    if (!this.isDrawScheduled) {
      this.isDrawScheduled = true;
      requestAnimationFrame(() => this.draw());
    }
  }

  draw() {
    this.isDrawScheduled = false;
    const { canvas } = this;
    if (!this.shape || !canvas.clientWidth) {
      return;
    }
    // Setting a size allocates the canvas again, even if the size is the same.
    if (canvas.width !== SUPERSAMPLING * canvas.clientWidth || canvas.height !== SUPERSAMPLING * canvas.clientHeight) {
      canvas.width = SUPERSAMPLING * canvas.clientWidth;
      canvas.height = SUPERSAMPLING * canvas.clientHeight;
    }
    this.paint();
  }

  /** Draws on the canvas at the size that it has, and writes the letters and the legend. */
  paint() {
    const colouring = this.colourings[this.menu.value](this.shape);
    paintShape(this.canvas, this.shape, colouring.colours, this.camera, this.radius);

    const { right, up } = cameraAxes(this.camera);
    const opposite = (direction) => direction.map((value) => -value);
    [opposite(right), right, up, opposite(up)].forEach((direction, edge) => {
      this.element.querySelector(".letters").children[edge].textContent = directionLetters(direction);
    });

    const legend = this.element.querySelector(".legend");
    legend.replaceChildren();
    for (const [text, colour] of colouring.keys ?? []) {
      const key = addElement(legend, "span");
      addElement(key, "i").style.background = `rgb(${colour})`;
      key.append(text);
    }
    if (colouring.scale) {
      legend.append(colouring.low);
      const stops = colouring.scale.map((colour) => `rgb(${colour})`);
      addElement(legend, "i", { className: "scale" }).style.background = `linear-gradient(90deg, ${stops})`;
      legend.append(colouring.high);
    }
  }
}
