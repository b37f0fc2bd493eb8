// Shared by all views: server state, serialised actions, the undo stack, messages and small components.

import { fetchJson, h, setChildren } from "/assets/served.js";

const STATUS_DURATION_MS = 4000;
const KEY_LABELS = { ArrowLeft: "←", ArrowRight: "→", Escape: "Esc", Delete: "Del" };

export const $ = (selector) => document.querySelector(selector);
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction) =>
  fraction == null ? "–" : `${(100 * fraction).toFixed(fraction < 0.1 && fraction > 0 ? 1 : 0)}%`;
export const formatLabel = ({ object, damaged }) =>
  damaged == null ? object : `${damaged ? "damaged" : "intact"} ${object}`;

/** `state` is the latest response of /api/state. review.js assigns the view and the callbacks. */
export const shell = {
  state: null,
  view: null,
  onStateChange() {},
  showView() {},
  learnModel() {},
  updateUndoButton() {
    $("#undo").disabled = !undoStack.length && !this.view?.editor?.hasUnsavedStrokes;
  },
};

const undoStack = [];
let isBusy = false;
let statusTimer;

export async function refreshState() {
  shell.state = await fetchJson("/api/state");
  shell.onStateChange();
}

/** Run `action` unless another is in progress, so that an early key press cannot label an image before it is shown. */
export async function runAction(action) {
  if (isBusy) return;
  isBusy = true;
  document.body.setAttribute("aria-busy", "true");
  try {
    await action();
    showError(null);
  } catch (error) {
    showError(error);
  } finally {
    isBusy = false;
    document.body.removeAttribute("aria-busy");
  }
}

/** Show the message of `error`, or hide the error banner if it is null. */
export function showError(error) {
  $("#error").hidden = !error;
  $("#error").textContent = error?.message ?? "";
}

export function showStatus(message) {
  $("#status").textContent = message;
  clearTimeout(statusTimer);
  statusTimer = setTimeout(() => ($("#status").textContent = ""), STATUS_DURATION_MS);
}

/** Report a saved action and push `undoAction`, which reverts it. Each tab has its own undo stack. */
export function recordAction(message, undoAction) {
  undoStack.push(undoAction);
  shell.updateUndoButton();
  showStatus(`Saved: ${message}`);
}

export async function undoLastAction() {
  await undoStack.at(-1)?.();
  undoStack.pop();
  shell.updateUndoButton();
}

/** Create a button with the shortcuts `keys`, of which it shows the first. review.js dispatches on `data-keys`. */
export function createButton(label, keys, action, attributes = {}) {
  const [key] = keys;
  const keyHint = key && h("kbd", {}, KEY_LABELS[key] ?? (key.length > 1 ? key : key.toUpperCase()));
  const onclick = () => runAction(action);
  return h(
    "button",
    { type: "button", "data-keys": keys.join(" "), onclick, ...attributes },
    label,
    label && " ",
    keyHint,
  );
}

export const createEmptyState = (title, text, ...children) =>
  h("div", { class: "card empty-state" }, h("h2", {}, title), h("p", { class: "muted" }, text), children);

/** The progress bar is indeterminate without `total`. */
export const createProgressCard = (title, text, completed, total) =>
  h(
    "div",
    { class: "card empty-state" },
    h("progress", total ? { value: completed, max: total } : {}),
    h("h2", {}, title),
    h("p", { class: "muted" }, text),
  );

export const createGradeBadge = (grade) => h("span", { class: `grade grade-${grade}`, title: `Grade ${grade}` }, grade);

function closeDialog(value) {
  if (isBusy) document.body.setAttribute("aria-busy", "true");
  $("#dialog").close(value);
}

/** Show a modal dialog. Resolves to its return value, which is "" on Escape. */
export async function showDialog(title, ...content) {
  const dialog = setChildren($("#dialog"), h("h2", { id: "dialog-title" }, title), content);
  dialog.append(
    h("p", { class: "row" }, h("button", { onclick: () => closeDialog("") }, "Close ", h("kbd", {}, "Esc"))),
  );
  dialog.returnValue = "";
  dialog.showModal();
  document.body.removeAttribute("aria-busy");
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (isBusy) document.body.setAttribute("aria-busy", "true");
  return dialog.returnValue;
}

/** Resolves to the key of the option that the user chose, or to "" if none. `options` maps keys to button labels. */
export function askQuestion(title, text, options) {
  const createOption = ([key, label]) =>
    h("button", { "data-keys": key, onclick: () => closeDialog(key) }, label, " ", h("kbd", {}, key.toUpperCase()));
  return showDialog(title, h("p", {}, text), h("p", { class: "row" }, Object.entries(options).map(createOption)));
}

/** Resolves to whether the view may leave its image. If it has unsaved strokes, the user saves or discards them. */
export async function resolveUnsavedStrokes() {
  const { editor, saveMask } = shell.view ?? {};
  if (!editor?.hasUnsavedStrokes) return true;
  const options = { k: "Keep editing", s: "Save them", d: "Discard them" };
  const answer = await askQuestion("The mask is not saved", "What should happen to your changes?", options);
  if (answer === "s") await saveMask();
  if (answer === "d") editor.cancelEditing();
  return !editor.hasUnsavedStrokes;
}

/** Resolves to a name, typed in or selected from `objectNames` by its number, or to "" if cancelled. */
export function promptObjectName(title, objectNames, noun = "object") {
  const submitName = (name) => closeDialog(name.trim().normalize("NFC").toLowerCase());
  const input = h("input", { "aria-label": `A new ${noun}`, placeholder: `A new ${noun}`, maxlength: 60 });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    submitName(input.value);
  });
  const createOption = (name, index) =>
    h(
      "button",
      { "data-keys": index + 1, onclick: () => submitName(name) },
      name,
      " ",
      index < 9 && h("kbd", {}, index + 1),
    );
  const newButton =
    objectNames.length > 0 &&
    h("button", { "data-keys": "n", onclick: () => input.focus() }, "New ", h("kbd", {}, "N"));
  return showDialog(
    title,
    h("p", { class: "row" }, objectNames.map(createOption)),
    h(
      "p",
      { class: "row" },
      newButton,
      input,
      h("button", { class: "primary", onclick: () => submitName(input.value) }, "Save"),
    ),
  );
}
