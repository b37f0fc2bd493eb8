// The Fleet view: summary figures, training status and the table of drones.

import { h } from "/assets/served.js";
import { renderCurves } from "./charts.js";
import {
  capitalizeText,
  createBadge,
  createButton,
  createEmptyState,
  createHeading,
  createProgressBar,
  createTable,
  formatAccuracy,
  formatDate,
  formatDuration,
  formatMessage,
  formatSentence,
  formatSize,
  patchChildren,
  sumValues,
} from "./components.js";
import { renderTraining } from "./training.js";

/** The badge variant of each drone state, in the table's sort order. */
const STATE_VARIANTS = {
  ready: "good",
  resting: "warn",
  paused: "warn",
  offline: "bad",
  invited: "busy",
  expired: "idle",
  left: "idle",
  revoked: "idle",
};
const STATE_ORDER = Object.keys(STATE_VARIANTS);
const CONNECTED_STATES = ["ready", "resting", "paused"];
/** A connected drone sends a heartbeat every 10 s. */
const MAX_HEARTBEAT_AGE_S = 15;

export const isMember = (drone) => CONNECTED_STATES.includes(drone.state) || drone.state === "offline";

export function renderFleet(page) {
  const { training, models, current_model: version } = page.state;
  const currentModel = models.find((model) => model.version === version);
  patchChildren("notices", createNotices(page.state));
  patchChildren("figures", createSummaryCards(page.state, currentModel));
  renderTraining(page);
  if (training.state === "training" || Object.keys(training.curves).length || !currentModel) {
    const emptyText = page.state.privacy.enabled
      ? "A private run releases no curves."
      : "They are drawn here as the fleet trains.";
    renderCurves(
      "run-curves",
      training.curves,
      training.run && (training.state === "training" ? "this run" : "the latest run"),
      emptyText,
    );
  } else {
    renderCurves("run-curves", currentModel.curves, `model ${version}`);
  }
  patchChildren("drones", createDroneTable(page));
  patchChildren("objects", createObjectList(page, currentModel));
}

function createNotices({ model_error: modelError, quarantined_batches: batchIds }) {
  const subject = batchIds.length > 1 ? `Batches ${batchIds.join(", ")} are` : `Batch ${batchIds[0]} is`;
  return [
    modelError && h("p", { class: "notice error", role: "alert" }, formatSentence(modelError)),
    batchIds.length > 0 &&
      h("p", { class: "notice" }, `${subject} in quarantine. `, h("a", { href: "#batches" }, "Review the batches")),
  ].filter(Boolean);
}

function createObjectList({ state, isConsoleDown }, currentModel) {
  const trainedNames = new Set(Object.keys(currentModel?.pictures ?? {}).map((label) => label.split("/")[0]));
  const createItem = (name) =>
    h("li", {}, h("b", {}, name), currentModel && !trainedNames.has(name) && h("small", {}, " not in the model yet"));
  return [
    createHeading("Objects", "", createButton("Add an object", "addObject", "", { disabled: isConsoleDown })),
    h("ul", { class: "object-list" }, state.objects.map(createItem)),
    h("p", { class: "muted" }, "Drones train only on directories with these names. Other images wait until theirs is added."),
  ];
}

function createSummaryCards({ drones, privacy }, currentModel) {
  const createCard = (title, value, caption) =>
    h("div", { class: "card" }, h("span", {}, title), h("b", {}, value), h("span", {}, caption));
  const countDrones = (state) => drones.filter((drone) => drone.state === state).length;
  const notReadyCounts = ["resting", "paused", "offline", "invited"]
    .filter(countDrones)
    .map((state) => `${countDrones(state)} ${state}`);
  const memberCount = drones.filter(isMember).length;
  const uploadMb = sumValues(drones.map((drone) => drone.sent_mb));
  const downloadMb = sumValues(drones.map((drone) => drone.received_mb));
  const { epsilon_spent: epsilonSpent, epsilon_budget: epsilonBudget } = privacy;
  const scoreText =
    currentModel?.balanced_accuracy == null
      ? "not scored"
      : `${formatAccuracy(currentModel.scores)} balanced accuracy`;
  return [
    createCard(
      "Drones ready",
      `${countDrones("ready")} of ${memberCount}`,
      notReadyCounts.join(", ") || (memberCount ? "all are connected" : "none enrolled yet"),
    ),
    createCard(
      "Current model",
      currentModel ? `Version ${currentModel.version}` : "None yet",
      currentModel ? scoreText : "the first run makes one",
    ),
    createCard(
      "Traffic since the start",
      formatSize(uploadMb + downloadMb),
      `${formatSize(uploadMb)} up, ${formatSize(downloadMb)} down`,
    ),
    privacy.enabled
      ? createCard("Privacy spent", `ε ${epsilonSpent.toFixed(2)} of ${epsilonBudget}`, [
          createProgressBar(epsilonSpent, epsilonBudget, "Privacy budget spent"),
          `private runs, δ ${privacy.delta.toExponential()}`,
        ])
      : createCard(
          "Differential privacy",
          "Off",
          epsilonSpent ? `earlier runs spent ε ${epsilonSpent.toFixed(2)}` : "secure aggregation, without noise",
        ),
  ];
}

const compareDrones = (a, b) =>
  STATE_ORDER.indexOf(a.state) - STATE_ORDER.indexOf(b.state) || a.name.localeCompare(b.name, "en", { numeric: true });
const formatTraffic = (sizeMb) => (sizeMb ? formatSize(sizeMb) : "–");

function createDroneTable({ state, isConsoleDown }) {
  const createInviteButton = (attributes) =>
    createButton("Invite a drone", "invite", "", { disabled: isConsoleDown, ...attributes });
  if (!state.drones.length) {
    return [
      createHeading("Drones"),
      createEmptyState(
        "No drones yet",
        "Invite each one by name. Its owner joins with the invitation.",
        createInviteButton({ class: "primary" }),
      ),
    ];
  }
  const cohort = new Set(state.training.state === "training" ? state.training.cohort : []);
  const renderName = (drone) => [
    h("b", {}, drone.name),
    drone.fingerprint && h("small", { class: "fingerprint", title: "Its key's fingerprint" }, drone.fingerprint),
  ];
  const createStateBadge = (drone) => {
    if (drone.state !== "ready") return createBadge(STATE_VARIANTS[drone.state], capitalizeText(drone.state));
    if (cohort.has(drone.name)) return createBadge("busy", "Training");
    return drone.detail ? createBadge("warn", "Partly ready") : createBadge("good", "Ready");
  };
  const renderState = (drone) => [
    createStateBadge(drone),
    state.training.awaited.includes(drone.name) && h("small", {}, "Training waits for it"),
    drone.detail && h("small", {}, formatMessage(capitalizeText(drone.detail))),
  ];
  const renderLastContact = ({ state: droneState, last_contact: timestamp }) => {
    if (!timestamp) return "never";
    const elapsedSeconds = (Date.parse(state.now) - Date.parse(timestamp)) / 1000;
    if (CONNECTED_STATES.includes(droneState) && elapsedSeconds <= MAX_HEARTBEAT_AGE_S) return "now";
    return h("time", { datetime: timestamp, title: formatDate(timestamp) }, `${formatDuration(elapsedSeconds)} ago`);
  };
  const renderModelVersion = (drone) =>
    drone.model ? [drone.model, drone.model !== state.current_model && h("small", {}, "not current")] : "–";
  const renderAction = (drone) => {
    const [label, action] = isMember(drone)
      ? ["Revoke", "revoke"]
      : drone.state === "invited"
        ? ["Withdraw", "revoke"]
        : ["Invite again", "invite"];
    return createButton(label, action, drone.name, { "aria-label": `${label} ${drone.name}`, disabled: isConsoleDown });
  };
  const columns = [
    ["Drone", "name title", renderName],
    ["State", "text wide", renderState],
    ["Last contact", "", renderLastContact],
    ["Model", "number", renderModelVersion],
    ["Up", "number", (drone) => formatTraffic(drone.sent_mb)],
    ["Down", "number", (drone) => formatTraffic(drone.received_mb)],
    [h("span", { class: "visually-hidden" }, "Action"), "number action", renderAction],
  ];
  return [
    createHeading("Drones", "", createInviteButton()),
    createTable(columns, state.drones.toSorted(compareDrones), (drone) => ({ id: `drone-${drone.name}` })),
  ];
}
