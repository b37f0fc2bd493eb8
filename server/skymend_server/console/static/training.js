// The Training card: the current round and its secure aggregation phase, or the reason that training is blocked.

import { h } from "/assets/served.js";
import {
  capitalizeText,
  createBadge,
  createButton,
  createProgressBar,
  formatCount,
  formatSentence,
  patchChildren,
} from "./components.js";

const PHASE_DESCRIPTIONS = {
  keys: "Each drone computes its response, and publishes fresh keys.",
  shares: "Drones exchange encrypted shares, so that the sum survives a dropout.",
  admit: "Drones decide which labels have enough images and holders to enter the batch.",
  upload: "Each drone uploads its masked response.",
  confirm: "Drones sign the list of those whose upload arrived, and sum their counts.",
  unmask: "Drones unmask the totals that cover enough images. The rest stay masked.",
};
const SEALING_PHASES = ["shares", "admit", "upload", "confirm", "unmask"];
const ROUND_PHASES = ["keys", "upload", "confirm", "unmask"];

export function renderTraining({ state, trainingRequest, lastError }) {
  const { training } = state;
  const isRunning = training.state === "training";
  const isRequestPending = trainingRequest?.handledCount === training.requests;
  const badge = isRunning
    ? createBadge("busy", "Running")
    : training.state === "failed"
      ? createBadge("bad", "Failed")
      : createBadge("warn", "Waiting");
  const startButton = createButton(isRequestPending && !isRunning ? "Requested…" : "Start training", "train", "", {
    id: "train",
    class: "primary",
    disabled: isRunning || Boolean(lastError),
  });
  const cancelButton =
    training.cancellable && createButton("Cancel run", "cancel", "", { id: "cancel", disabled: Boolean(lastError) });
  patchChildren(
    "training",
    h("div", { class: "heading" }, h("h2", {}, "Training ", badge), h("div", { class: "controls" }, cancelButton, startButton)),
    isRunning && createRoundProgress(training),
    trainingRequest && !isRequestPending && !isRunning && createRequestResult(state.models[0], trainingRequest),
    training.reason && createBlockedReason(training),
    training.awaited.length > 0 && h("p", { class: "awaited" }, `Waiting for ${training.awaited.join(", ")}.`),
  );
}

function createRoundProgress({ round, step, phase, cohort, stage, done, total }) {
  const isSealing = step === "seal" && phase !== "keys";
  const phaseNames = isSealing ? SEALING_PHASES : ROUND_PHASES;
  const phaseIndex = phaseNames.indexOf(phase);
  const isStageActive = done < total; // `stage` names a finished stage until the next one reports progress.
  return [
    h(
      "p",
      { class: "round" },
      h("b", {}, isSealing ? "Sealing" : `Round ${round || 1}`),
      h(
        "span",
        { class: "muted" },
        ` ${isSealing ? "a batch" : `aggregates “${step}”`} over ${formatCount(cohort.length, "drone")}`,
      ),
    ),
    h(
      "ol",
      { class: "phases", "aria-label": "The phases of this round's secure aggregation" },
      phaseNames.map((name, index) =>
        h(
          "li",
          { class: index < phaseIndex && "past", "aria-current": index === phaseIndex && "step" },
          capitalizeText(name),
        ),
      ),
    ),
    h("p", { class: "muted phase" }, PHASE_DESCRIPTIONS[phase] ?? "The server processes the totals."),
    isStageActive && [
      h("p", { class: "stage" }, h("span", {}, stage), h("span", {}, `${done} of ${total}`)),
      createProgressBar(done, total, stage),
    ],
  ];
}

function createRequestResult(latestModel, trainingRequest) {
  if ((latestModel?.version ?? 0) === trainingRequest.latestVersion)
    return h("p", { class: "notice" }, "Your request produced no new model.");
  const { version, promoted, note } = latestModel;
  const modelLink = h("a", { href: "#models", "data-action": "select", "data-value": version }, `Model ${version}`);
  return h(
    "p",
    { class: `notice ${promoted ? "good" : ""}` },
    modelLink,
    ` ${promoted ? "was promoted" : "was held back"}: ${note}.`,
  );
}

function createBlockedReason({ state, reason, remedy }) {
  // The server's hint names commands. Name the equivalent buttons instead.
  const hint = remedy
    .replace("run `skymend server train`", "press Start training")
    .replace("`skymend server batches`", "the Batches view")
    .replace("`skymend server enrol NAME`", "Invite a drone, below");
  return h(
    "dl",
    { class: "blocked-reason" },
    h("dt", {}, state === "failed" ? "What went wrong" : "Why it waits"),
    h("dd", {}, formatSentence(reason)),
    hint && [h("dt", {}, "What would unblock it"), h("dd", {}, formatSentence(hint))],
  );
}
