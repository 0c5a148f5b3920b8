
// The picture of the model, with a slider for each leading mode and the volume of each structure.

const SLIDER_LIMIT = 3; // standard deviations
const SLIDER_STEP = 0.1; // standard deviations

const modes = scene.modes.map(decodeArray);
const meanVolumes = signedVolumes(mean);
const sliders = scene.shares.map(addSlider);
const volumeReadouts = scene.volumes.map((_, structure) => addVolumeReadout(structure));

const modelStage = new Stage(document.querySelector(".explorer .stage"), {
  Plain: () => ({ colours: pointColours((point) => structureColour(structureOfPoint[point])) }),
  ...changeColourings(),
  "Where it varies": () => sizeColouring(variation),
});
modelStage.radius = findModelRadius();
modelStage.onReset = resetSliders;
if (!scene.moves) {
  modelStage.menu.value = Object.keys(changeColourings()).pop();
}
showInstance();
// After its Back button, a browser may put the sliders where they were, without telling the page.
window.addEventListener("pageshow", () => setTimeout(showInstance));

/** Shows the instance that the sliders give, with its coefficients and its volumes. */
function showInstance() {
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
  showVolumes(movedPoints(change));
  modelStage.show({ change });
}

function resetSliders() {
  for (const { input } of sliders) {
    input.value = 0;
  }
  showInstance();
}

/** Returns the radius of a sphere that holds the model with its first mode at either end of the slider. */
function findModelRadius() {
  const radii = [-SLIDER_LIMIT, SLIDER_LIMIT].map((deviations) => {
    const points = movedPoints(modes[0].map((value) => deviations * value));
    return largestSize(vectorLengths(points));
  });
  return largestSize(radii) || 1;
}

/** Adds the slider of a mode that holds `percentage` of the variance. Returns its input and the text of its value. */
function addSlider(percentage, mode) {
  const label = addElement(byId("sliders"), "label");
  const row = addElement(label, "span", { className: "row" });
  addElement(row, "span", { textContent: `Mode ${mode + 1}` });
  addElement(row, "small", { textContent: `${percentage.toFixed(1)}%` });
  const readout = addElement(row, "span");
  const input = addElement(label, "input", {
    type: "range",
    min: -SLIDER_LIMIT,
    max: SLIDER_LIMIT,
    step: SLIDER_STEP,
    value: 0,
    autocomplete: "off",
    oninput: showInstance,
  });
  return { input, readout };
}

function formatDeviations(deviations) {
  const size = `${Math.abs(deviations).toFixed(1)} SD`;
  if (deviations === 0) {
    return size;
  }
  return deviations > 0 ? `+${size}` : `−${size}`;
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

function showVolumes(points) {
  // The picture may have fewer points than the model, so it gives only the ratio to the true volume of the mean.
  signedVolumes(points).forEach((signedVolume, structure) => {
    const volume = (scene.volumes[structure] * signedVolume) / meanVolumes[structure];
    volumeReadouts[structure].value = `${volume.toFixed(volume < 100 ? 2 : 0)} ${scene.volumeUnit}`;
  });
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
