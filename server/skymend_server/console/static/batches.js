// The Batches view: every sealed batch, with the actions that resolve a quarantine.

import { h } from "/assets/served.js";
import {
  capitalizeText,
  createBadge,
  createButton,
  createEmptyState,
  createHeading,
  createTable,
  formatCount,
  formatDate,
  patchChildren,
  sumValues,
} from "./components.js";

const STATE_VARIANTS = { active: "good", quarantined: "warn", dropped: "idle" };

export function renderBatches({ state: { batches }, lastError }) {
  if (!batches) {
    const placeholder = lastError
      ? createEmptyState("No batches to show", "They appear once the server answers.")
      : h("div", { class: "empty-state" }, h("progress"));
    return patchChildren("batch-list", placeholder);
  }
  if (!batches.length) {
    const fleetLink = h("a", { class: "button", href: "#fleet" }, "See what training waits for");
    const text = "A batch is sealed when three or more drones have new images.";
    return patchChildren("batch-list", createEmptyState("No batch yet", text, fleetLink));
  }
  const renderActions = ({ batch, state }) => {
    const createAction = (label, action) =>
      createButton(label, action, batch, { "aria-label": `${label} batch ${batch}`, disabled: Boolean(lastError) });
    return [state === "quarantined" && createAction("Accept", "accept"), state !== "dropped" && createAction("Drop", "drop")];
  };
  const columns = [
    ["Batch", "title", (batch) => [h("b", {}, `Batch ${batch.batch}`), h("small", {}, formatDate(batch.created))]],
    ["State", "text wide", renderState],
    ["Training images", "text wide", renderImageCounts],
    ["Drones", "text wide", (batch) => batch.drones.join(", ")],
    [h("span", { class: "visually-hidden" }, "Action"), "number action", renderActions],
  ];
  patchChildren(
    "batch-list",
    createHeading("Batches", "a model is trained on the active ones"),
    createTable(columns, batches, (batch) => ({ id: `batch-${batch.batch}` })),
  );
}

const renderState = ({ state, note, in_current_model: isInCurrentModel }) => [
  createBadge(STATE_VARIANTS[state], capitalizeText(state)),
  note && h("small", {}, capitalizeText(note)),
  isInCurrentModel && h("small", {}, state === "dropped" ? "Still in the current model" : "In the current model"),
];

function renderImageCounts({ images }) {
  const counts = Object.entries(images).sort();
  if (!counts.length) return "Not released";
  return [
    formatCount(sumValues(Object.values(images)), "image"),
    h("small", {}, counts.map(([label, count]) => `${count} ${label.replace("/", " ")}`).join(", ")),
  ];
}
