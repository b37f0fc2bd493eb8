// The printed maps: an overview and, where its labels would crowd, numbered detail sheets. Lengths are in CSS pixels.
const SHEET_WIDTH = 700;
const SHEET_HEIGHT = 440;
const SHEET_MARGIN = 46;
const MAX_SHEET_LABELS = 45;
const LABEL_HEIGHT = 14;
const LABEL_CHARACTER_WIDTH = 7.8;
const MAX_LABEL_LENGTH = 30;

function getEnclosingBounds(boxes) {
  return [0, 1, 2, 3].map((side) => boxes.reduce((extreme, box) => (side < 2 ? Math.min : Math.max)(extreme, box[side]), boxes[0][side]));
}

/** Halve `marks` across the side that limits the scale, until each part fits on one sheet. */
function splitIntoSheets(marks) {
  const sheetCount = Math.ceil(marks.length / MAX_SHEET_LABELS);
  if (sheetCount <= 1) return [marks];
  const [left, top, right, bottom] = getEnclosingBounds(marks.map(({ anchor }) => [...anchor, ...anchor]));
  const axis = (right - left) / SHEET_WIDTH > (bottom - top) / SHEET_HEIGHT ? 0 : 1;
  const sorted = [...marks].sort((a, b) => a.anchor[axis] - b.anchor[axis]);
  const cut = Math.round((marks.length * Math.floor(sheetCount / 2)) / sheetCount);
  return [...splitIntoSheets(sorted.slice(0, cut)), ...splitIntoSheets(sorted.slice(cut))];
}

/** Return the free box nearest to `x`, `y` for a label of `width`, by a search along a spiral, and reserve it. */
function placeLabel(x, y, width, occupied) {
  for (let step = 0; ; step++) {
    const radius = 12 + 5 * Math.sqrt(step);
    const angle = 2.4 * step - Math.PI / 2;
    const left = Math.max(0, Math.min(SHEET_WIDTH - width, x + (radius + width / 2) * Math.cos(angle) - width / 2));
    const top = Math.max(0, Math.min(SHEET_HEIGHT - LABEL_HEIGHT, y + radius * Math.sin(angle) - LABEL_HEIGHT / 2));
    const box = [left, top, left + width, top + LABEL_HEIGHT];
    if (step > 5000 || !occupied.some((other) => other[0] < box[2] + 2 && other[2] > left - 2 && other[1] < box[3] + 2 && other[3] > top - 2)) {
      occupied.push(box);
      return box;
    }
  }
}

function renderScaleBar(pixelsPerUnit) {
  const pixelsPerMetre = pixelsPerUnit * data.unitsPerMetre;
  const magnitude = 10 ** Math.floor(Math.log10(140 / pixelsPerMetre));
  const metres = magnitude * [5, 2, 1].find((factor) => factor * magnitude * pixelsPerMetre <= 140.01);
  return createElement(
    "g",
    { class: "scale", transform: `translate(4 ${SHEET_HEIGHT - 32})` },
    createElement("rect", { width: 200, height: 28 }),
    createElement("path", { d: `M8 15v6h${metres * pixelsPerMetre}v-6` }),
    createElement("text", { x: 8 + (metres * pixelsPerMetre) / 2, y: 14 }, `${metres.toLocaleString("en")} m`),
    createElement("text", { x: 178, y: 18 }, "↑ N"),
  );
}

/** `marks` are labelled at their `anchor`, and those with a `frame` are also boxed. */
function renderSheet(caption, [left, top, right, bottom], marks, margin) {
  const minSide = data.unitsPerMetre ? 15 * data.unitsPerMetre : 300;
  const scale = Math.min((SHEET_WIDTH - 2 * margin) / Math.max(right - left, minSide), (SHEET_HEIGHT - 2 * margin) / Math.max(bottom - top, minSide));
  const toSheet = (x, y) => [(x - (left + right) / 2) * scale + SHEET_WIDTH / 2, (y - (top + bottom) / 2) * scale + SHEET_HEIGHT / 2];
  const points = marks.map(({ anchor }) => toSheet(...anchor));
  const occupied = [[0, SHEET_HEIGHT - 32, 204, SHEET_HEIGHT], ...points.map(([x, y]) => [x - 1, y - 1, x + 1, y + 1])];
  const lines = [];
  const labels = marks.map(({ label, frame, kind }, index) => {
    const [x, y] = points[index];
    const text = label.length > MAX_LABEL_LENGTH ? `…${label.slice(1 - MAX_LABEL_LENGTH)}` : label;
    const width = 6 + LABEL_CHARACTER_WIDTH * text.length;
    const box = placeLabel(x, y, width, occupied);
    const leader = `M${x - 1} ${y - 1}h2v2h-2zM${x} ${y}L${box[0] + width / 2} ${box[1] + LABEL_HEIGHT / 2}`;
    if (frame) {
      const [[x0, y0], [x1, y1]] = [toSheet(frame[0], frame[1]), toSheet(frame[2], frame[3])];
      lines.push(`M${x0} ${y0}H${x1}V${y1}H${x0}z`);
    }
    lines.push(leader);
    const background = createElement("rect", { x: box[0], y: box[1], width, height: LABEL_HEIGHT });
    return createElement("g", { class: `label label-${kind}` }, background, createElement("text", { x: box[0] + width / 2, y: box[3] - 3 }, text));
  });
  const content = createElement("use", { href: "#print-content", transform: `translate(${toSheet(0, 0)}) scale(${scale})` });
  const leaders = ["leader-halo", "leader"].map((name) => createElement("path", { class: name, d: lines.join("") }));
  const sheet = createElement("svg", { viewBox: `0 0 ${SHEET_WIDTH} ${SHEET_HEIGHT}` }, content, ...leaders, ...labels, data.unitsPerMetre ? renderScaleBar(scale) : "");
  return createElement("figure", { class: "sheet" }, createElement("figcaption", {}, caption), sheet);
}

/** Draw the filtered items of `lists`, and label `items`. `filterName` is added to each caption. */
function drawPrintedMaps(lists, items, filterName) {
  const marks = items.filter(({ path }) => path).map((item) => ({ label: item.label, anchor: getAnchor(item), kind: item.list.id }));
  const parts = splitIntoSheets(marks);
  const frames = parts.length > 1 ? parts.map((part) => getEnclosingBounds(part.map(({ anchor }) => [...anchor, ...anchor]))) : [];
  const sheetMarks = frames.map((frame, index) => ({ label: `${index + 1}`, anchor: [(frame[0] + frame[2]) / 2, (frame[1] + frame[3]) / 2], frame, kind: "sheet" }));
  const title = frames.length ? `Overview of ${frames.length} map sheets, which follow the lists` : "Map";
  const overview = renderSheet(`${title} ${filterName}`, data.bounds, frames.length ? sheetMarks : marks, 8);
  const content = createElement("g", { id: "print-content" }, ...[...baseLayers.children].map((layer) => layer.cloneNode()), ...renderShapes(lists));
  document.getElementById("print-overview").replaceChildren(overview, createElement("svg", { width: 0, height: 0, style: "position: absolute" }, content));
  const sheets = frames.map((frame, index) => renderSheet(`Map sheet ${index + 1} of ${frames.length} ${filterName}`, frame, parts[index], SHEET_MARGIN));
  document.getElementById("print-sheets").replaceChildren(...sheets);
}
