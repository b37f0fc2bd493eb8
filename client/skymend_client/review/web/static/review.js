// Entry point of the review page: tabs, keyboard shortcuts and state polling.
// A view has `title`, `element`, `shortcuts` and `open()`, and optionally `update()` and `handleKey(event)`.
// One with a mask also has `editor` and `saveMask()`.

import { h, setChildren } from "/assets/served.js";
import { defectsView } from "./defects.js";
import { framesView } from "./frames.js";
import { learnView, startTraining } from "./learn.js";
import { ignoreDoubleClicks } from "./pointer-guard.js";
import { routeView } from "./route.js";
import {
  $,
  refreshState,
  resolveUnsavedStrokes,
  runAction,
  shell,
  showDialog,
  showError,
  undoLastAction,
} from "./shell.js";
import { surfacesView } from "./surfaces.js";
import { tilesView } from "./tiles.js";

const VIEWS = {
  tiles: tilesView,
  defects: defectsView,
  frames: framesView,
  surfaces: surfacesView,
  learn: learnView,
  route: routeView,
};
const POLL_INTERVAL_MS = { working: 250, idle: 2000 };
const GLOBAL_SHORTCUTS = [
  ["[ ]", "Previous or next view"],
  ["Z", "Undo"],
  ["M", "Learn from the labels"],
  ["Tab", "Reach any button"],
  ["?", "These keys"],
];

let activeViewName = null;
let isUnreachable = false;
let sourceName = null;

shell.showView = async (name) => {
  if (!(await resolveUnsavedStrokes())) return;
  if (shell.view?.editor?.isEditing) shell.view.editor.cancelEditing();
  activeViewName = name;
  shell.view = VIEWS[name];
  history.replaceState(null, "", `#${name}`);
  const createTab = (tabName) =>
    h(
      "button",
      { "aria-current": tabName === name && "page", onclick: () => runAction(() => shell.showView(tabName)) },
      VIEWS[tabName].title,
    );
  setChildren($("#tabs"), shell.state.views.map(createTab));
  if (!VIEWS[name].element.isConnected) setChildren($("#view"), VIEWS[name].element);
  await VIEWS[name].open();
};

shell.learnModel = async () => {
  await shell.showView("learn");
  if (activeViewName === "learn" && !shell.state.learning.missing) await startTraining();
};

shell.onStateChange = () => {
  const { views, source } = shell.state;
  $("h1").textContent = `Review ${source}`;
  document.title = `Review ${source} · Skymend`;
  sourceName ??= source;
  if (source !== sourceName) {
    // A learned model was applied, and its inspection replaces everything on the page.
    sourceName = source;
    history.replaceState(null, "", "#defects");
    return location.reload();
  }
  if (activeViewName) VIEWS[activeViewName].update?.();
  else runAction(() => shell.showView(views.find((name) => `#${name}` === location.hash) ?? views[0]));
};

async function pollState() {
  try {
    await refreshState();
    if (isUnreachable) showError(null);
    isUnreachable = false;
  } catch (error) {
    isUnreachable = true;
    showError(error);
    if (!activeViewName) setChildren($("#view"));
  }
  setTimeout(pollState, shell.state?.working && !isUnreachable ? POLL_INTERVAL_MS.working : POLL_INTERVAL_MS.idle);
}

function showShortcuts() {
  const createRow = ([keys, description]) =>
    h(
      "tr",
      {},
      h(
        "td",
        {},
        keys.split(" ").map((key) => [h("kbd", {}, key), " "]),
      ),
      h("td", {}, description),
    );
  const shortcuts = [...(VIEWS[activeViewName]?.shortcuts ?? []), ...GLOBAL_SHORTCUTS];
  return showDialog("Keys", h("table", {}, shortcuts.map(createRow)));
}

const handleUndo = () => runAction(async () => shell.view?.editor?.undoStroke() || (await undoLastAction()));

/** Dispatch a keydown event. Returns a truthy value if it was handled. */
function handleKey(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isDialogOpen = $("#dialog").open;
  if (event.target.matches("input, select") || !activeViewName) return false;
  if (event.target.matches("button, a") && (key === " " || key === "Enter")) return false;
  if (key === "z" && !isDialogOpen) return handleUndo();
  // Some keyboard layouts type brackets with AltGr.
  if ((event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key)) return false;
  if (!isDialogOpen) {
    const { views } = shell.state;
    const step = { "[": views.length - 1, "]": 1 }[key];
    if (step) return runAction(() => shell.showView(views[(views.indexOf(activeViewName) + step) % views.length]));
    if (key === "m") return event.repeat || runAction(shell.learnModel);
    if (key === "?") return showShortcuts();
    if (VIEWS[activeViewName].handleKey?.(event)) return true;
  }
  const buttons = [...$(isDialogOpen ? "#dialog" : "#view").querySelectorAll("[data-keys]:not([data-keys=''])")];
  const boundButton = buttons.find((button) => button.dataset.keys.split(" ").includes(key));
  // Ignore auto-repeat, so that a held key cannot label a sequence of images.
  if (!event.repeat || key.startsWith("Arrow")) boundButton?.click();
  return boundButton;
}

document.addEventListener("keydown", (event) => handleKey(event) && event.preventDefault());
// A button that retained focus after a click would capture Space and Enter.
document.addEventListener("click", (event) => event.detail && event.target.closest("button, a")?.blur(), true);
addEventListener("beforeunload", (event) => shell.view?.editor?.hasUnsavedStrokes && event.preventDefault());
ignoreDoubleClicks();
$("#undo").addEventListener("click", handleUndo);
$("#help").addEventListener("click", showShortcuts);
pollState();
