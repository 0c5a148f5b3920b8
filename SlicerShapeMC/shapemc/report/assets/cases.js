
// The chosen case: its picture, its article, and its marks in the table and among the scores.
//
// Rows, dots and articles carry the case's number in `data-case`. `scene.cases` is null for a case without a shape.

const UNMARKED_COLOUR = [205, 208, 212];
const MARK_SEARCH_PIXELS = 64; // The side of the small pictures in which the best view of the marks is sought.
const PRINTED_PIXELS = 480; // The side of each case's picture on paper.

const casePanel = byId("case");
const caseColourings = { "Marked regions": markColouring, ...changeColourings() };
const caseStage = casePanel && new Stage(casePanel.querySelector(".stage"), caseColourings);
let chosenCase = 0;

if (casePanel) {
  casePanel.classList.add("choosable");
  const pick = (element) => {
    chooseCase(Number(element.dataset.case));
    casePanel.scrollIntoView({ block: "nearest" });
  };
  for (const button of document.querySelectorAll("#quality [data-case]")) {
    button.closest("tr").onclick = () => pick(button);
  }
  for (const dot of document.querySelectorAll("circle[data-case]")) {
    dot.onclick = () => pick(dot);
  }
  chooseCase(Math.max(0, scene.cases.findIndex(Boolean)));
  window.addEventListener("beforeprint", addPrintedPictures);
}

function chooseCase(number) {
  chosenCase = number;
  for (const element of document.querySelectorAll("[data-case]")) {
    (element.closest("tr") ?? element).classList.toggle("chosen", Number(element.dataset.case) === number);
  }
  caseStage.element.hidden = !scene.cases[number];
  if (scene.cases[number]) {
    putOnStage(caseStage, number);
  }
}

/** Shows a case's marks from the side that shows most of them. Without marks, it shows the change from the mean. */
function putOnStage(stage, number) {
  const data = scene.cases[number];
  const [suspect, unseen] = [data.suspect, data.unseen].map(decodeFlags);
  const shape = { ...data, change: decodeArray(data.change), suspect, unseen };
  const anyMarks = suspect.map((flag, point) => Math.max(flag, unseen[point]));
  const marks = anyMarks.includes(1) && anyMarks;
  stage.radius = Math.max(...[mean, movedPoints(shape.change)].map((points) => largestSize(vectorLengths(points)))) || 1;
  stage.homeView = marks && !scene.flat ? bestView(shape, marks, stage.radius) : scene.views[0];
  stage.camera = cameraOfView(stage.homeView);
  stage.menu.selectedIndex = marks ? 0 : stage.menu.length - 1;
  stage.show(shape);
}

function markColouring({ suspect, unseen, unseenName }) {
  const kinds = [
    { name: "Suspect", flags: suspect, colour: scene.colours.suspect },
    { name: unseenName, flags: unseen, colour: scene.colours.unseen },
  ].filter(({ flags }) => flags.includes(1));
  const colours = pointColours((point) => kinds.find(({ flags }) => flags[point])?.colour ?? UNMARKED_COLOUR);
  return { colours, keys: kinds.map(({ name, colour }) => [name, colour]) };
}

/** Returns the one of `scene.views` in which the marked points cover the most pixels. */
function bestView(shape, marks, radius) {
  const size = { width: MARK_SEARCH_PIXELS, height: MARK_SEARCH_PIXELS };
  const canvas = Object.assign(document.createElement("canvas"), size);
  const colours = pointColours((point) => [255 * marks[point], 0, 0]);
  const rednesses = scene.views.map((view) => {
    paintShape(canvas, shape, colours, cameraOfView(view), radius);
    const { data } = canvas.getContext("2d").getImageData(0, 0, size.width, size.height);
    return data.reduce((sum, level, i) => (i % 4 === 0 ? sum + level - data[i + 1] : sum), 0);
  });
  return scene.views[rednesses.indexOf(Math.max(...rednesses))];
}

/** Gives the article of the chosen case and of each flagged case a picture of its own, which only paper shows. */
function addPrintedPictures() {
  for (const article of casePanel.querySelectorAll("article")) {
    const number = Number(article.dataset.case);
    const isPrinted = article.dataset.status === "check" || number === chosenCase;
    if (isPrinted && scene.cases[number] && !article.querySelector(".stage")) {
      const element = caseStage.element.cloneNode(true);
      element.hidden = false;
      element.querySelector("select").replaceChildren();
      article.prepend(element);
      const stage = new Stage(element, caseColourings);
      Object.assign(stage.canvas, { width: PRINTED_PIXELS, height: PRINTED_PIXELS });
      putOnStage(stage, number);
      stage.paint();
    }
  }
}
