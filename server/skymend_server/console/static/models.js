// The Models view: all versions, with the scores, confusion matrices and curves of the selected one.

import { appendToken, h } from "/assets/served.js";
import { renderCurves } from "./charts.js";
import {
  $,
  capitalizeText,
  createBadge,
  createButton,
  createEmptyState,
  createHeading,
  createProgressBar,
  createTable,
  formatAccuracy,
  formatCount,
  formatDate,
  formatDuration,
  formatPercent,
  patchChildren,
  sumValues,
} from "./components.js";
import { createConfusionMatrix } from "./confusion.js";

let renderedInputs = [];

export function renderModels({ state, selectedVersion, lastError }) {
  const { models } = state;
  const inputs = [models, selectedVersion, lastError];
  if (inputs.every((input, index) => input === renderedInputs[index])) return;
  renderedInputs = inputs;
  $("model").hidden = !models.length;
  if (!models.length) {
    const fleetLink = h("a", { class: "button", href: "#fleet" }, "See what training waits for");
    return patchChildren(
      "versions",
      createEmptyState("No model yet", "Each training run adds a version here, with its scores.", fleetLink),
    );
  }
  const currentModel = models.find((model) => model.current) ?? models[0];
  const selectedModel = models.find((model) => model.version === selectedVersion) ?? currentModel;
  const isStale = Boolean(lastError);
  patchChildren(
    "versions",
    createHeading("Versions", "choose one to see its scores"),
    createVersionTable(models, currentModel, selectedModel, isStale),
  );
  patchChildren("scores", createScores(selectedModel, isStale));
  patchChildren("label-counts", createLabelCounts(selectedModel));
  renderCurves("model-curves", selectedModel.curves, `model ${selectedModel.version}`);
}

function createVersionTable(models, currentModel, selectedModel, isStale) {
  const renderVersion = (model) => [
    createButton(`Model ${model.version}`, "select", model.version, {
      class: "plain",
      "aria-pressed": String(model === selectedModel),
    }),
    h("small", {}, formatDate(model.created)),
  ];
  const renderState = (model) => {
    if (model.file_missing) return createBadge("bad", model.current ? "Current, file missing" : "File missing");
    if (model.current) return createBadge("good", "Current");
    if (!model.promoted) return createBadge("warn", "Held back");
    return createBadge("idle", model.version < currentModel.version ? "Earlier" : "Rolled back");
  };
  const renderAccuracy = ({ balanced_accuracy: accuracy, scores }) =>
    h(
      "span",
      { class: "score" },
      formatAccuracy(scores),
      accuracy != null && createProgressBar(accuracy, 1, "Balanced accuracy"),
    );
  const renderAction = (model) => {
    const label = model.promoted && model.version < currentModel.version ? "Roll back" : "Make current";
    return (
      !model.current &&
      createButton(label, "rollback", model.version, {
        disabled: isStale,
        "aria-label": `${label}: model ${model.version}`,
      })
    );
  };
  const columns = [
    ["Version", "title", renderVersion],
    ["State", "", renderState],
    ["Balanced accuracy", "", renderAccuracy],
    ["Verdict", "text wide", (model) => capitalizeText(model.note)],
    [h("span", { class: "visually-hidden" }, "Action"), "number action", renderAction],
  ];
  return createTable(columns, models, (model) => ({
    id: `version-${model.version}`,
    class: model === selectedModel && "selected",
    "data-action": "select",
    "data-value": model.version,
  }));
}

function createScores(model, isStale) {
  const { version, parent, cohort, rounds, seconds, scores } = model;
  const runSummary = `${parent ? `after model ${parent}, ` : ""}${formatCount(rounds, "round")} in ${formatDuration(seconds)}, ${formatCount(cohort.length, "drone")}`;
  const downloadLink =
    !isStale &&
    !model.file_missing &&
    h("a", { class: "button", href: appendToken(`/api/models/${version}`), download: true }, "Download");
  const heading = createHeading(`Model ${version}`, runSummary, downloadLink);
  if (scores.balanced_accuracy == null) {
    return [
      heading,
      createEmptyState(
        "No scores",
        "Scores need a whole batch online, with ten or more held-out images. A private run needs more, to outweigh its noise.",
      ),
    ];
  }
  const createMetric = (title, value) => h("div", {}, h("span", {}, title), h("b", {}, value));
  const createPercentMetric = (title, fraction) => fraction != null && createMetric(title, formatPercent(fraction));
  return [
    heading,
    h(
      "div",
      { class: "figures" },
      createMetric("Balanced accuracy", formatAccuracy(scores)),
      createPercentMetric("On the object alone", scores.object_balanced_accuracy),
      createPercentMetric("Predicted unknown", scores.unknown_share),
      createPercentMetric("Calibration error", scores.calibration_error),
      createMetric(scores.held_out ? "Held-out images" : "Training images", scores.pictures.toLocaleString()),
    ),
    !scores.held_out &&
      h(
        "p",
        { class: "notice" },
        "No images were held out, so these scores are optimistic. Set ",
        h("code", {}, "held_out"),
        " in server.toml.",
      ),
    scores.margin != null &&
      h(
        "p",
        { class: "notice" },
        "A private run's counts include noise. The true balanced accuracy lies within the margin with 95% confidence.",
      ),
    h("div", { class: "matrices" }, scores.confusion ? createMatrices(scores) : createRecallTable(scores)),
  ];
}

const createMatrices = (scores) => [
  createConfusionMatrix("Object and condition", scores.confusion),
  createConfusionMatrix("Object alone", scores.object_confusion),
  h(
    "p",
    { class: "muted" },
    "The diagonal holds the correct predictions. An image predicted as another object counts under that object alone, whatever its condition.",
  ),
];

/** A private run releases the recall of each label, and no confusion matrix. */
function createRecallTable({ recall }) {
  const columns = [
    ["Label", "text", ([label]) => label.replace("/", " ")],
    ["Estimated recall", "number", ([, fraction]) => formatPercent(fraction, 0)],
  ];
  return createTable(columns, Object.entries(recall));
}

function createLabelCounts({ pictures: countsByLabel, cohort, batches }) {
  const counts = Object.values(countsByLabel);
  const maxCount = Math.max(...counts);
  const columns = [
    ["Label", "text", ([label]) => label.replace("/", " ")],
    ["", "bar-cell", ([label, count]) => createProgressBar(count, maxCount, label)],
    ["Images", "number", ([, count]) => count.toLocaleString()],
  ];
  return [
    createHeading("Trained on", `${formatCount(sumValues(counts), "image")} across the fleet`),
    createTable(columns, Object.entries(countsByLabel)),
    h(
      "p",
      { class: "muted cohort" },
      batches.length > 0 && `${batches.length > 1 ? "Batches" : "Batch"} ${batches.join(", ")}. `,
      cohort.length > 0 && `With ${cohort.join(", ")}.`,
    ),
  ];
}
