// The view that outlines damage on whole frames: defects that an inspection missed, or labels on raw footage.

import { appendToken, fetchJson, h, setChildren } from "/assets/served.js";
import { getCurrentDefect, recordEdit } from "./defects.js";
import { BRUSH_SHORTCUTS, MaskEditor } from "./mask-editor.js";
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
  showStatus,
} from "./shell.js";
import { loadImage } from "./viewport.js";

const editor = new MaskEditor(() => renderActions());
const heading = h("div", { class: "heading" });
const actions = h("div", { class: "actions" });
const card = h("div", { class: "card editor" }, heading, editor.element, actions);
const element = h("div");
let frame = null;
let anchorDefectId = null; // The current defect when this view was last opened.
let damagedObject = null; // The object of the outline that was saved last.

const isInspection = () => Boolean(shell.state.inspection);

async function showFrame(query) {
  frame = await fetchJson(`/api/frames?${new URLSearchParams(query)}`);
  if (!frame) {
    const placeholder = shell.state.tiles?.reading
      ? createProgressCard("Reading the footage", "The first frame shows as soon as it is ready.")
      : createEmptyState("No frames were kept", "There are no whole images to outline damage on.");
    return setChildren(element, placeholder);
  }
  const [image, mask] = await Promise.all([
    loadImage(appendToken(`/frames/${frame.index}`), frame.name),
    frame.mask && loadImage(frame.mask),
  ]);
  editor.showImage(image, frame.size, mask, { frame: frame.index }, createOutlineOverlay());
  editor.radius = frame.size[0] / 120;
  const listedText =
    isInspection() && ` ${formatCount(frame.outlines.length, "defect")} already listed here, in white.`;
  setChildren(
    heading,
    h(
      "div",
      {},
      h("h2", {}, isInspection() ? "Add a missed defect" : "Outline the damage"),
      h("span", { class: "muted" }, "Click on damage to outline it.", listedText),
    ),
    h("span", { class: "muted", id: "frame-name" }, `${frame.name} · ${frame.index + 1} of ${frame.count}`),
  );
  if (!card.isConnected) setChildren(element, card);
}

function createOutlineOverlay() {
  const canvas = h("canvas", { width: frame.size[0], height: frame.size[1], class: "outlines" });
  const context = canvas.getContext("2d");
  for (const ring of frame.outlines.flat()) {
    context.moveTo(...ring[0]);
    for (const point of ring) context.lineTo(...point);
  }
  for (const [strokeStyle, width] of [
    ["#17232e", 4],
    ["#fff", 2],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: (width * frame.size[0]) / 1200, lineJoin: "round" }).stroke();
  }
  return canvas;
}

const showAdjacentFrame = (step) => showFrame({ index: frame.index + step });

function renderActions() {
  const repeatable = { "data-repeatable": true };
  const controls = editor.isEditing
    ? [
        createButton(damagedObject ? `Save as damaged ${damagedObject}` : "Save defect", ["Enter"], saveMask, {
          class: "primary",
        }),
        damagedObject && createButton("Object", ["o"], chooseObject),
        editor.createToolbar(),
      ]
    : [
        createButton("Paint a defect", ["b"], () => editor.startEditing(), { class: "primary" }),
        isInspection() && createButton("Back to the list", ["Escape"], () => shell.showView("defects")),
        h("span", { class: "spacer" }),
        createButton("", ["ArrowLeft"], () => showAdjacentFrame(-1), { "aria-label": "Previous", ...repeatable }),
        createButton("", ["ArrowRight"], () => showAdjacentFrame(1), { "aria-label": "Next", ...repeatable }),
      ];
  setChildren(actions, h("div", { class: "row" }, controls));
}

async function chooseObject() {
  const objectNames = shell.state.objects.filter((name) => name !== "other");
  const name = await promptObjectName("What is damaged here?", objectNames);
  if (name) damagedObject = (await fetchJson("/api/objects", { name })).name;
  renderActions();
}

async function saveMask() {
  if (!editor.mask.includes(1)) return showStatus("Click or paint the damage first");
  editor.setBrushDown(false);
  if (!damagedObject) await chooseObject();
  if (!damagedObject) return;
  const { index } = frame;
  const response = await fetchJson(`/api/frames/${index}/defects`, {
    object: damagedObject,
    mask: editor.encodeMask(),
  });
  if (isInspection()) recordEdit(response, `a missed ${damagedObject} defect`);
  else recordOutlines(response, index);
  await Promise.all([showFrame({ index: index + !isInspection() }), refreshState()]);
}

function recordOutlines({ revision, count }, index) {
  const message = `${formatCount(count, "outline")} on ${damagedObject}`;
  recordAction(message, async () => {
    const { saved } = await fetchJson("/api/outlines/undo", { revision });
    showStatus(saved ? `Undone: ${message}` : "Not undone: that label has changed since.");
    frame.index = index;
    await Promise.all([shell.showView("frames"), refreshState()]);
  });
}

function openView() {
  const hasDefectChanged = anchorDefectId !== getCurrentDefect()?.id;
  anchorDefectId = getCurrentDefect()?.id;
  return showFrame(hasDefectChanged && anchorDefectId ? { near: anchorDefectId } : { index: frame?.index ?? 0 });
}

export const framesView = {
  get title() {
    return isInspection() ? "Missed" : "Damage";
  },
  element,
  shortcuts: [["← →", "Previous or next frame"], ["B", "Take the brush"], ...BRUSH_SHORTCUTS],
  open: openView,
  update: () => !frame && shell.state.frames && runAction(openView),
  handleKey: (event) => editor.handleKey(event),
  editor,
  saveMask,
};
