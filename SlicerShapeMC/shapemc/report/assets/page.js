
// Sorting the tables, and saving the charts.

const PNG_PIXELS_PER_UNIT = 4; // A chart of 480 units then has 1,920 pixels, which is 300 dots per inch at 16 cm.

for (const heading of document.querySelectorAll("th")) {
  const { textContent } = heading;
  heading.replaceChildren();
  addElement(heading, "button", { textContent });
  heading.onclick = () => sortTable(heading);
}

for (const svg of document.querySelectorAll("figure svg")) {
  const buttons = addElement(svg.parentElement, "span", { className: "save screen" });
  addElement(buttons, "button", { textContent: "Save SVG", onclick: () => saveChart(svg, "svg") });
  addElement(buttons, "button", { textContent: "Save PNG", onclick: () => saveChart(svg, "png") });
}

/** Sorts a table by the column of a heading, in the other direction if it is sorted by it. Empty cells come last. */
function sortTable(heading) {
  const isAscending = heading.getAttribute("aria-sort") !== "ascending";
  for (const other of heading.parentElement.children) {
    other.removeAttribute("aria-sort");
  }
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");

  const compareTexts = new Intl.Collator("en", { numeric: true }).compare;
  const compare = heading.classList.contains("number") ? (a, b) => parseFloat(a) - parseFloat(b) : compareTexts;
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex].textContent);
    if (a === "" || b === "") {
      return (a === "") - (b === "");
    }
    return isAscending ? compare(a, b) : compare(b, a);
  });
  body.append(...rows);
}

/** Saves a chart as a file with this ending. The tooltips are left out, because they hold the cases' names. */
async function saveChart(svg, ending) {
  const copy = svg.cloneNode(true);
  for (const tooltip of copy.querySelectorAll("title")) {
    tooltip.remove();
  }
  const { width, height } = svg.viewBox.baseVal;
  copy.setAttribute("width", width);
  copy.setAttribute("height", height);
  let href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(copy))}`;

  if (ending === "png") {
    const image = Object.assign(new Image(), { src: href });
    await image.decode();
    const canvas = document.createElement("canvas");
    canvas.width = PNG_PIXELS_PER_UNIT * width;
    canvas.height = PNG_PIXELS_PER_UNIT * height;
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  const name = svg.getAttribute("aria-label").toLowerCase().replaceAll(" ", "_");
  Object.assign(document.createElement("a"), { href, download: `${name}.${ending}` }).click();
}
