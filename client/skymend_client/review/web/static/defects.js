// The Defects view: review the defects of an inspection one at a time, beside the map.

import { appendToken, fetchJson, h, setChildren } from "/assets/served.js";
import { MarkerLayer, createPlanarMap, fitMapToPoints, toLatLng } from "./map.js";
import { BRUSH_SHORTCUTS, MaskEditor } from "./mask-editor.js";
import {
  askQuestion,
  createButton,
  createEmptyState,
  createGradeBadge,
  formatCount,
  formatLabel,
  formatPercent,
  promptObjectName,
  recordAction,
  refreshState,
  resolveUnsavedStrokes,
  runAction,
  shell,
  showError,
  showStatus,
} from "./shell.js";
import { loadImage } from "./viewport.js";

const FILTER_TITLES = {
  unreviewed: "To review",
  confirmed: "Confirmed",
  rejected: "Rejected",
  added: "Added",
  suppressed: "Suppressed",
  all: "All",
};
const THUMBNAIL_COUNT = 5;
const MEASURED_TYPE = "as measured";

const editor = new MaskEditor(() => renderActions());
const heading = h("div", { class: "heading" });
const actions = h("div", { class: "actions" });
const detailCard = h("div", { class: "card editor" }, heading, editor.element, actions);
const mainPanel = h("section", { class: "main-panel" });
const mapElement = h("div", { class: "map", "aria-label": "Map of the defects" });
const filterBar = h("div", { class: "row filters" });
const thumbnailStrip = h("div", { class: "strip" });
const exportBar = h("div", { class: "row outputs" });
const noticeBar = h("p", { class: "notice", hidden: true });
const legend = h(
  "p",
  { class: "muted legend" },
  "The number is the grade. ○ to review, □ confirmed or added, × rejected.",
);

let items = []; // The defect index: {id, at, grade, review}, in review order.
let indexVersion = null;
let activeFilter = "unreviewed";
let currentDefect = null; // The full record of the displayed defect.
let prefetch = null; // {id, promise} of the next defect.
let map;
let markerLayer;
let isBackdropRequested = false;
let renderedExportStatus;

const matchesFilter = (item) => activeFilter === "all" || item.review === activeFilter;
const getCurrentIndex = () => items.findIndex((item) => item.id === currentDefect?.id);
const getPositions = () => items.map((item) => item.at).filter(Boolean);

/** Return up to `maxCount` items that match the filter, from the current one in direction `step`, wrapping around. */
function getNextItems(maxCount, step = 1) {
  const nextItems = [];
  const startIndex = getCurrentIndex();
  for (let offset = 1; offset <= items.length - (startIndex >= 0) && nextItems.length < maxCount; offset++) {
    const item = items.at((startIndex + offset * step) % items.length);
    if (matchesFilter(item)) nextItems.push(item);
  }
  return nextItems;
}

async function loadIndex() {
  const index = await fetchJson("/api/defects");
  indexVersion = index.version;
  prefetch = null;
  items = index.defects.map(([id, at, grade, review]) => ({ id, at, grade, review }));
  if (map) return;
  map = createPlanarMap(mapElement, index.located);
  fitMapToPoints(map, [...index.path, ...getPositions()]);
  L.polyline(index.path.map(toLatLng), { color: "#17232e", weight: 2, dashArray: "6 6", interactive: false }).addTo(
    map,
  );
  markerLayer = new MarkerLayer(map, (item) => runAction(() => navigateTo(item.id)));
}

async function loadBackdrop() {
  isBackdropRequested = true;
  const { path, corners } = (await fetchJson("/api/backdrop")) ?? {};
  if (!path) return;
  L.imageOverlay(appendToken(`/media/${path}`), corners.map(toLatLng), { pane: "tilePane" }).addTo(map);
  fitMapToPoints(map, [...corners, ...getPositions()]);
}

/** Resolves to [defect, image, mask]. The record is fetched unless `loadedDefect` supplies it. */
async function fetchDefect(id, loadedDefect) {
  const defect = loadedDefect ?? (await fetchJson(`/api/defects/${id}`));
  const paths = defect ? [defect.picture, defect.mask] : [];
  return [
    defect,
    ...(await Promise.all(paths.map((path) => loadImage(appendToken(`/media/${path}`), `Defect ${id}`)))),
  ];
}

function prefetchNextDefect() {
  const id = getNextItems(1)[0]?.id;
  prefetch = id && { id, promise: fetchDefect(id).catch(() => null) };
}

async function showDefect(id, loadedDefect) {
  const prefetched = id && prefetch?.id === id && !loadedDefect && (await prefetch.promise);
  const [defect, image, mask] = prefetched || (id ? await fetchDefect(id, loadedDefect) : []);
  currentDefect = defect ?? null;
  if (currentDefect) {
    upsertItem(currentDefect);
    const shape = /\b(roof|lawn)s?\b/.test(currentDefect.object) ? "area" : "auto";
    editor.showImage(image, currentDefect.size, mask, { picture: currentDefect.picture, shape });
    renderHeading();
    if (mainPanel.firstChild !== detailCard) setChildren(mainPanel, detailCard);
  } else {
    editor.isEditing = false;
    setChildren(mainPanel, createEmptyList());
  }
  renderSidebar();
  prefetchNextDefect();
}

const navigateTo = async (id) => (await resolveUnsavedStrokes()) && showDefect(id);

function createEmptyList() {
  const nextSteps = h(
    "p",
    { class: "row" },
    createButton("Add a missed defect", ["a"], () => shell.showView("frames")),
    createButton("Learn", ["m"], () => shell.learnModel(), { class: "primary" }),
  );
  if (!items.length)
    return createEmptyState(
      "The model found no defects",
      "If it missed some, paint them on the flight's frames.",
      nextSteps,
    );
  if (activeFilter === "unreviewed") {
    return createEmptyState(
      "Every defect is reviewed",
      "The report and its exports follow your review. Next, adapt the model to your corrections.",
      nextSteps,
    );
  }
  return createEmptyState(`Nothing is ${activeFilter} yet`, "Choose another list beside the map.");
}

/** Insert a defect into the index, or update its entry. */
function upsertItem({ id, at, grade, review }) {
  const existingItem = items.find((item) => item.id === id);
  if (existingItem) Object.assign(existingItem, { at, grade, review });
  else items.push({ id, at, grade, review });
}

const formatArea = (areaM2) => `${areaM2.toFixed(areaM2 < 1 ? 2 : 1)} m²`;

function renderHeading() {
  const defect = currentDefect;
  const metadata = [
    `Grade ${defect.grade} of 4`,
    defect.length_m != null && `${defect.length_m.toFixed(1)} m long`,
    defect.width_m != null && `${Math.round(1000 * defect.width_m)} mm wide`,
    defect.area_m2 != null && formatArea(defect.area_m2),
    defect.asset_id != null && `on ${defect.asset_id}`,
    defect.suspected && "only suspected",
    defect.outlined ? `${formatPercent(defect.damage_ratio)} of a tile` : "no outline: click the damage",
    defect.confidence != null && `${formatPercent(defect.confidence)} sure`,
    defect.confidence != null && `seen ${formatCount(defect.sightings, "time")}`,
  ];
  const reviewStatus = defect.label ? `${defect.review}, saved as ${formatLabel(defect.label)}` : defect.review;
  setChildren(
    heading,
    h(
      "h2",
      {},
      createGradeBadge(defect.grade),
      ` ${defect.object}: ${defect.damage_type} `,
      h("span", { class: `grade severity-${defect.severity}`, id: "severity", title: "Severity" }, defect.severity),
      " ",
      h("span", { class: "muted", id: "defect-id" }, defect.id),
    ),
    h("span", { class: `review-status ${defect.review}` }, reviewStatus),
    h("span", { class: "muted metadata" }, metadata.filter(Boolean).join(" · ")),
  );
}

function renderActions() {
  if (editor.isEditing) {
    const pixelCount = editor.mask.reduce((sum, value) => sum + value, 0);
    const paintedArea = currentDefect.pixel_m2 && h("b", {}, `${formatArea(pixelCount * currentDefect.pixel_m2)}. `);
    const saveButton = createButton("Save", ["Enter"], saveMask, { class: "primary" });
    return setChildren(
      actions,
      h("div", { class: "row" }, saveButton, editor.createToolbar()),
      h("p", { class: "muted" }, paintedArea, "Click to outline, or drag to paint. Two fingers pan and zoom."),
    );
  }
  const createGradeButton = (grade) =>
    createButton("", [`${grade}`], () => applyEdit({ grade }, `grade ${grade}`), {
      "aria-label": `Grade ${grade}`,
      "aria-pressed": `${grade === currentDefect.grade}`,
    });
  const rejectedLabel = currentDefect.object === "other" ? "other" : `intact ${currentDefect.object}`;
  setChildren(
    actions,
    h(
      "div",
      { class: "row" },
      createButton(
        `Confirm: damaged ${currentDefect.object}`,
        ["c", "Enter"],
        () => submitVerdict("confirm", "confirmed"),
        { class: "primary" },
      ),
      createButton(`Reject: ${rejectedLabel}`, ["x"], () => submitVerdict("reject", "rejected")),
      createButton("Dismiss", ["d"], () => submitVerdict("dismiss", "dismissed"), {
        title: "A duplicate, or unclear: leaves the list and saves no label",
      }),
      h("span", { class: "spacer" }),
      createButton("", ["ArrowLeft"], () => showAdjacentDefect(-1), {
        "aria-label": "Previous",
        "data-repeatable": true,
      }),
      createButton("", ["ArrowRight"], () => showAdjacentDefect(1), { "aria-label": "Next", "data-repeatable": true }),
    ),
    h(
      "div",
      { class: "row" },
      h("span", { class: "muted" }, "Grade"),
      [1, 2, 3, 4].map(createGradeButton),
      createButton("Object", ["o"], changeObject),
      createButton("Type", ["y"], changeType),
      createButton("Severity", ["s"], changeSeverity),
      createButton("Brush", ["b"], () => editor.startEditing()),
      createButton("Hide", ["h"], toggleMask, {
        "aria-pressed": `${editor.element.classList.contains("mask-hidden")}`,
      }),
      createButton("Add missed", ["a"], () => shell.showView("frames")),
    ),
  );
}

function toggleMask() {
  editor.element.classList.toggle("mask-hidden");
  renderActions();
}

function renderSidebar() {
  const counts = { all: items.length, unreviewed: 0, confirmed: 0, rejected: 0, added: 0, suppressed: 0 };
  for (const item of items) counts[item.review]++;
  const filterNames = Object.keys(FILTER_TITLES).filter(
    (name) => name !== "suppressed" || counts.suppressed || name === activeFilter,
  );
  const nextFilter = filterNames[(filterNames.indexOf(activeFilter) + 1) % filterNames.length];
  const createFilterButton = (name) =>
    h(
      "button",
      {
        "aria-pressed": `${name === activeFilter}`,
        "data-keys": name === nextFilter && "l",
        onclick: () => runAction(() => selectFilter(name)),
      },
      `${FILTER_TITLES[name]} `,
      h("b", {}, counts[name].toLocaleString("en")),
    );
  setChildren(filterBar, filterNames.map(createFilterButton));
  setChildren(thumbnailStrip, getNextItems(THUMBNAIL_COUNT).map(getOrCreateThumbnail));
  const selectedItem = currentDefect?.at ? items[getCurrentIndex()] : null;
  if (selectedItem && !map.getBounds().contains(toLatLng(selectedItem.at)))
    map.panTo(toLatLng(selectedItem.at), { animate: false });
  markerLayer.setItems(
    items.filter((item) => item.at),
    selectedItem,
  );
}

function getOrCreateThumbnail(item) {
  const title = `${item.id}, grade ${item.grade}`;
  return (
    [...thumbnailStrip.children].find((thumbnail) => thumbnail.title === title) ??
    h(
      "button",
      { title, onclick: () => runAction(() => navigateTo(item.id)) },
      h("img", { src: appendToken(`/defects/${item.id}`), alt: "" }),
      createGradeBadge(item.grade),
    )
  );
}

function renderExports() {
  const { publishing, failure, report, notice } = shell.state.inspection;
  const status = failure ?? (publishing ? "Updating the report…" : "The report follows your review.");
  noticeBar.hidden = !notice;
  noticeBar.textContent = notice ?? "";
  if (status === renderedExportStatus) return;
  renderedExportStatus = status;
  const createLink = (name, label) =>
    h("a", { class: "button", href: appendToken(`/exports/${name}`), download: name }, label);
  setChildren(
    exportBar,
    h("span", { class: failure ? "notice error" : "muted", title: report }, status),
    h("span", { class: "spacer" }),
    createLink("report.html", "Report"),
    createLink("defects.csv", "CSV"),
    createLink("defects.geojson", "GeoJSON"),
    createLink("inspection.xlsx", "Excel"),
  );
}

async function selectFilter(name) {
  if (!(await resolveUnsavedStrokes())) return;
  activeFilter = name;
  return showDefect(items.find(matchesFilter)?.id);
}

const showAdjacentDefect = (step) => showDefect(getNextItems(1, step)[0]?.id ?? currentDefect.id);

function saveMask() {
  if (!editor.mask.includes(1)) return showStatus("The mask is empty: paint the damage, or cancel and reject");
  return applyEdit({ mask: editor.encodeMask() }, "the mask");
}

async function changeObject() {
  const object = await promptObjectName("What is this?", shell.state.objects);
  if (object) await applyEdit({ object }, `it is ${object}`);
}

async function changeType() {
  const types = await fetchJson(`/api/damage-types?${new URLSearchParams({ object: currentDefect.object })}`);
  const options = currentDefect.reviewed_type ? [...types, MEASURED_TYPE] : types;
  const type = await promptObjectName("What type of damage is it?", options, "type");
  if (type) await applyEdit({ damage_type: type === MEASURED_TYPE ? "" : type }, `the type is ${type}`);
}

async function changeSeverity() {
  const options = { 1: "low", 2: "moderate", 3: "high", 4: MEASURED_TYPE };
  const severity =
    options[await askQuestion("How severe is it?", "Your choice outlasts a change of the mask.", options)];
  if (severity)
    await applyEdit({ severity: severity === MEASURED_TYPE ? "" : severity }, `the severity is ${severity}`);
}

/** Post `edit`. If another tab changed the defect first, nothing is saved and the response holds that tab's version. */
async function postEdit(edit, message) {
  const response = await fetchJson(`/api/defects/${currentDefect.id}`, { revision: currentDefect.revision, ...edit });
  if (response.saved) recordEdit(response, message);
  else showStatus("Not saved: another tab has just changed this defect. Here is its work.");
  return response;
}

/** Update the index from the response to a saved edit, and push the edit onto the undo stack. */
export function recordEdit({ defect, added, version }, message) {
  const { id, revision } = defect;
  [defect, ...added].forEach(upsertItem);
  if (version === indexVersion + 1 + added.length) indexVersion = version;
  if (added.length) message += `, and ${formatCount(added.length, "separate defect")}`;
  recordAction(`${id}, ${message}`, async () => {
    for (const other of added) await fetchJson(`/api/defects/${other.id}/undo`, { revision: other.revision });
    const response = await fetchJson(`/api/defects/${id}/undo`, { revision });
    showStatus(response.saved ? `Undone: ${id}, ${message}` : "Not undone: another tab has changed this defect since.");
    await Promise.all([loadIndex(), refreshState()]);
    if (response.defect) currentDefect = response.defect;
    else if (currentDefect?.id === id) currentDefect = null;
    await shell.showView(response.defect ? "defects" : "frames");
  });
}

async function applyEdit(edit, message) {
  const response = await postEdit(edit, message);
  await showDefect(response.defect?.id, response.defect);
}

async function submitVerdict(verdict, message) {
  const response = await postEdit({ verdict }, message);
  if (response.saved) await showDefect(getNextItems(1)[0]?.id);
  else await showDefect(response.defect?.id, response.defect);
}

export const getCurrentDefect = () => currentDefect;

export const defectsView = {
  title: "Defects",
  element: h(
    "div",
    { class: "split wide" },
    mainPanel,
    h(
      "aside",
      {},
      noticeBar,
      h("div", { class: "card" }, filterBar, mapElement, legend, thumbnailStrip),
      h("div", { class: "card" }, exportBar),
    ),
  ),
  shortcuts: [
    ["C", "Confirm"],
    ["X", "Reject: the image shows no damage"],
    ["D", "Dismiss a duplicate or an unclear one, saving no label"],
    ["1 2 3 4", "Confirm at this grade"],
    ["O", "Change the object"],
    ["Y", "Change the type of damage"],
    ["S", "Change the severity"],
    ["← →", "Previous or next"],
    ["L", "The next list: confirmed, rejected, added, suppressed, all"],
    ["H", "Hide or show the mask"],
    ["A", "Add a missed defect"],
    ["B", "Fix the mask with the brush"],
    ...BRUSH_SHORTCUTS,
  ],
  async open() {
    if (indexVersion !== shell.state.inspection.version) await loadIndex();
    renderExports();
    await showDefect(getCurrentIndex() >= 0 ? currentDefect.id : items.find(matchesFilter)?.id);
    if (!isBackdropRequested) loadBackdrop().catch(showError);
  },
  update() {
    renderExports();
    if (indexVersion != null && indexVersion < shell.state.inspection.version)
      loadIndex().then(renderSidebar, showError);
  },
  handleKey: (event) => editor.handleKey(event),
  editor,
  saveMask,
};
