// The Surfaces view: a click names the surface under it, and the overlay follows. A marker asks where it is least sure.

import { appendToken, fetchJson, h, setChildren } from "/assets/served.js";
import {
  createButton,
  createEmptyState,
  createProgressCard,
  formatCount,
  promptObjectName,
  recordAction,
  refreshState,
  runAction,
  shell,
  showError,
  showStatus,
} from "./shell.js";
import { Viewport, loadImage } from "./viewport.js";

const COLOURS = ["#e8442e", "#8a4fff", "#35c759", "#ffd60a", "#00b8e6", "#ff7ad9", "#ff9500", "#a2845e", "#ffffff"];
const SELECT_KEYS = "123456789";
const ANSWER_KEYS = "qwertyuio";
const REPLACE_DISTANCE_PX = 10; // On the screen. A click this close to an earlier one replaces or removes it.

const viewport = new Viewport({
  onTap: (point) => runAction(() => labelPoint(point)),
  onZoom: () => frame && renderControls(),
});
const canvas = h("canvas", { class: "surface-overlay" });
const markers = h("div", { class: "click-markers" });
const heading = h("div", { class: "heading" });
const actions = h("div", { class: "actions" });
const sidebar = h("aside");
const layout = h(
  "div",
  { class: "split" },
  h("div", { class: "card editor" }, heading, viewport.element, actions),
  sidebar,
);
const element = h("div");
const objectNames = []; // Append-only, so that an object's colour and shortcuts are stable until the page reloads.
let activeObject = null;
let frame = null;

viewport.element.classList.add("clickable");

const getColour = (name) => COLOURS[objectNames.indexOf(name) % COLOURS.length];

function addObjectNames(names) {
  objectNames.push(...new Set(names.filter((name) => !objectNames.includes(name))));
  activeObject ??= objectNames[0];
}

async function loadFrame(index) {
  const timer = setTimeout(() => {
    setChildren(element, createProgressCard("Reading the frame", "This takes a few seconds, once for each frame."));
  }, 300);
  try {
    const response = await fetchJson(`/api/surfaces/${index}`);
    clearTimeout(timer);
    await showFrame(response);
  } catch (error) {
    clearTimeout(timer);
    const nextButton =
      shell.state.frames > 1 &&
      createButton("Next frame", ["ArrowRight"], () => loadFrame((index + 1) % shell.state.frames));
    setChildren(element, createEmptyState("This frame cannot be labelled", error.message, nextButton));
  }
}

async function showFrame(response) {
  const isNewFrame = response.index !== frame?.index;
  const [classes, image] = await Promise.all([
    response.classes && loadImage(response.classes),
    isNewFrame && loadImage(appendToken(`/frames/${response.index}`), response.name),
  ]);
  frame = response;
  addObjectNames([...shell.state.objects, ...frame.objects]);
  if (isNewFrame) viewport.showLayers(image, frame.size, canvas, markers);
  drawOverlay(classes);
  const createMarker = ([name, x, y]) =>
    h("span", { class: "click-marker", style: { ...viewport.getPosition([x, y]), background: getColour(name) } });
  const question = h("span", { class: "question-marker", style: viewport.getPosition(frame.question) });
  setChildren(markers, frame.clicks.map(createMarker), question);
  renderControls();
  if (!layout.isConnected) setChildren(element, layout);
}

/** `classes` is an image whose grey levels index `frame.objects`. */
function drawOverlay(classes) {
  Object.assign(canvas, { width: classes?.naturalWidth ?? 1, height: classes?.naturalHeight ?? 1 });
  if (!classes) return;
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(classes, 0, 0);
  const imageData = context.getImageData(0, 0, canvas.width, canvas.height);
  const toAbgr = (hex) => parseInt(`ff${hex.match(/\w\w/g).toReversed().join("")}`, 16);
  const palette = new Uint32Array(256);
  palette.set(frame.objects.map((name) => toAbgr(getColour(name))));
  const pixels = new Uint32Array(imageData.data.buffer);
  for (let index = 0; index < pixels.length; index++) pixels[index] = palette[pixels[index] & 0xff];
  context.putImageData(imageData, 0, 0);
}

function labelPoint([x, y]) {
  const tolerance = (REPLACE_DISTANCE_PX * frame.size[0]) / viewport.layers.clientWidth;
  const remove = frame.clicks.filter((click) => Math.hypot(click[1] - x, click[2] - y) < tolerance).slice(0, 1);
  const add = remove[0]?.[0] === activeObject ? [] : [[activeObject, Math.floor(x), Math.floor(y)]];
  return changeClicks(add, remove, false);
}

async function changeClicks(add, remove, follow) {
  const path = `/api/surfaces/${frame.index}`;
  await showFrame(await fetchJson(path, { add, remove, follow }));
  const message = add.length ? `a click on ${add[0][0]}` : "one click fewer";
  recordAction(message, async () => {
    const response = await fetchJson(path, { add: remove, remove: add });
    showStatus(`Undone: ${message}`);
    await showFrame(response);
    await shell.showView("surfaces");
    await refreshState();
  });
  requestAnimationFrame(() => refreshState().catch(showError));
}

const answerQuestion = (name) => changeClicks([[name, ...frame.question]], [], true);

const skipQuestion = async () =>
  showFrame(await fetchJson(`/api/surfaces/${frame.index}`, { skip: frame.question, follow: true }));

function selectObject(name) {
  activeObject = name;
  renderControls();
}

async function addObject() {
  const text = await promptObjectName("Name a new surface", []);
  if (!text) return;
  const { name } = await fetchJson("/api/objects", { name: text });
  addObjectNames([name]);
  selectObject(name);
}

function toggleOverlay() {
  canvas.hidden = !canvas.hidden;
  renderControls();
}

const createSwatch = (name) => h("span", { class: "colour", style: { background: getColour(name) } });
const loadAdjacentFrame = (step) => loadFrame((frame.index + step + frame.count) % frame.count);

function renderControls() {
  const createObjectButton = (keys, action, getAttributes) => (name, index) =>
    createButton([createSwatch(name), name], [...(keys[index] ?? "")], () => action(name), getAttributes(name));
  const createSelectButton = createObjectButton(SELECT_KEYS, selectObject, (name) => ({
    "aria-pressed": `${name === activeObject}`,
    "aria-label": `Click as ${name}`,
  }));
  const createAnswerButton = createObjectButton(ANSWER_KEYS, answerQuestion, (name) => ({
    "aria-label": `It is ${name}`,
  }));
  setChildren(
    heading,
    h(
      "div",
      { class: "row" },
      h("h2", {}, "Click as"),
      objectNames.map(createSelectButton),
      createButton("New", ["n"], addObject),
    ),
  );
  setChildren(
    actions,
    h(
      "div",
      { class: "row" },
      createButton("Hide", ["h"], toggleOverlay, { "aria-pressed": `${canvas.hidden}`, "data-repeatable": true }),
      viewport.createZoomButton(() => markers.lastChild),
      h("span", { class: "spacer" }),
      h("span", { class: "muted", id: "frame-name" }, `${frame.name} · ${frame.index + 1} of ${frame.count}`),
      createButton("", ["ArrowLeft"], () => loadAdjacentFrame(-1), { "aria-label": "Previous" }),
      createButton("", ["ArrowRight"], () => loadAdjacentFrame(1), { "aria-label": "Next" }),
    ),
  );
  setChildren(
    sidebar,
    h(
      "div",
      { class: "card" },
      h("h2", {}, "What is inside the ring?"),
      h("p", { class: "muted" }, "The model is least sure of ground like this."),
      h("p", { class: "row" }, objectNames.map(createAnswerButton), createButton("Cannot tell", ["x"], skipQuestion)),
    ),
    statusCard,
  );
  renderStatus();
}

const statusCard = h("div", { class: "card" });

function renderStatus() {
  const { clicks, learning } = shell.state;
  const cacheKey = JSON.stringify([clicks, learning.missing]);
  if (cacheKey === statusCard.dataset.key) return;
  statusCard.dataset.key = cacheKey;
  setChildren(
    statusCard,
    h("h3", {}, `${formatCount(clicks, "click")} saved`),
    h("p", { class: "muted" }, "Click wherever the colour is wrong. Clicking a dot again removes it."),
    !learning.missing && createButton(learning.title, ["m"], () => shell.learnModel(), { class: "primary" }),
  );
}

function openView() {
  if (frame) return;
  if (shell.state.frames) return loadFrame(0);
  const card = shell.state.working
    ? createProgressCard("Reading the footage", "The first frame shows as soon as it is ready.")
    : createEmptyState("No frames were kept", "There are no whole images to click on.");
  setChildren(element, card);
}

export const surfacesView = {
  title: "Surfaces",
  element,
  shortcuts: [
    ["1 2 3 …", "Choose the surface that a click names"],
    ["Q W E …", "Say which surface is inside the ring"],
    ["X", "Ask about another point"],
    ["N", "Name a new surface"],
    ["H", "Hide or show the overlay"],
    ["F", "Zoom"],
    ["← →", "Previous or next frame"],
  ],
  open: openView,
  update() {
    if (frame) renderStatus();
    else if (element.querySelector("progress")) runAction(openView);
  },
};
