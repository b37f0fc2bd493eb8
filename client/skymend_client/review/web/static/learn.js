// The Learn view: train a model on the labels, and show its scores on the held-out labels.

import { fetchJson, h, setChildren } from "/assets/served.js";
import {
  createButton,
  createEmptyState,
  createProgressCard,
  formatCount,
  formatLabel,
  formatPercent,
  refreshState,
  shell,
} from "./shell.js";

const MIN_RELIABLE_HELD_OUT_COUNT = 30;
const element = h("div", { class: "split" });
let renderedState = null;

export async function startTraining() {
  await fetchJson("/api/learn", {});
  await refreshState();
}

async function applyModel() {
  await fetchJson("/api/inspect", {});
  await refreshState();
}

const createScoreCell = (score) =>
  h("td", { class: "score" }, score != null && h("meter", { value: score }), formatPercent(score));

/** Each of `rows` has `name`, `count`, `before` and `after`. */
function createScoreTable(title, rows, id) {
  const hasBaseline = rows.some((row) => row.before != null);
  const titles = [title, "Held out", ...(hasBaseline ? ["Before", "After"] : ["Score"])];
  const createRow = (row) =>
    h(
      "tr",
      {},
      h("td", {}, row.name),
      h("td", { class: "number" }, row.count),
      hasBaseline && createScoreCell(row.before),
      createScoreCell(row.after),
    );
  const headerRow = h(
    "tr",
    {},
    titles.map((text, index) => h("th", { class: index === 1 && "number" }, text)),
  );
  return rows.length > 0 && h("table", { id }, headerRow, rows.map(createRow));
}

function describeOutcome({ scores, improved }) {
  if (!scores.length) return "There are too few labels to measure whether learning helped.";
  if (improved) return null;
  const advice = shell.state.inspection ? " Your decisions still carry over by position." : "";
  return `Learning made nothing better on the held-out labels. Label more, and learn again.${advice}`;
}

function createNextStep({ command, applied, improved }) {
  if (applied) return h("p", {}, "You are reviewing its inspection, in ", h("code", {}, applied));
  if (!command)
    return h(
      "p",
      { class: "notice" },
      "This model names objects, but cannot find damage yet. Label damage, and learn again.",
    );
  const label = shell.state.inspection ? "Apply it to this flight" : "Inspect this footage with it";
  return [
    h("p", {}, createButton(label, ["a"], applyModel, { class: improved ? "primary" : null })),
    h(
      "p",
      { class: "muted" },
      "That writes a new directory, as this command does: ",
      h("code", { id: "command" }, command),
    ),
  ];
}

function createResultCard(result) {
  const { scores, images, notes, model } = result;
  const heldOutCount = scores.reduce((sum, score) => sum + score.count, 0);
  const outcome = describeOutcome(result);
  const roughText = `With ${formatCount(heldOutCount, "held-out label")} these figures are rough.`;
  const labelRows = (images?.rows ?? []).map((row) => ({ ...row, name: formatLabel(row) }));
  return h(
    "div",
    { class: "card result" },
    h("h2", {}, "On labels held out from learning"),
    outcome && h("p", { class: "notice", id: "outcome" }, outcome),
    createScoreTable("Measure", scores, "scores"),
    createScoreTable("Recall of the label", labelRows),
    heldOutCount > 0 && heldOutCount < MIN_RELIABLE_HELD_OUT_COUNT && h("p", { class: "muted" }, roughText),
    notes.map((text) => h("p", { class: "notice" }, text)),
    h("p", {}, "The saved model learned from every label: ", h("code", { id: "model" }, model)),
    createNextStep(result),
  );
}

function createMainCard({ missing, stage, done, total, result, failure }) {
  if (stage) return createProgressCard(stage, "You can go on labelling meanwhile.", done, total);
  const errorCard = failure && h("p", { class: "notice error" }, `That failed. ${failure}`);
  if (result) return [errorCard, createResultCard(result)];
  return [
    errorCard,
    createEmptyState(
      missing ? "Not yet" : "Ready to learn",
      missing ?? "Some labels are held out, to measure the result. No existing model file is changed.",
    ),
  ];
}

function renderView() {
  const { learning, counts, clicks, labels } = shell.state;
  const serializedState = JSON.stringify([learning, counts, clicks]);
  if (serializedState === renderedState) return;
  renderedState = serializedState;
  const { title, missing, advice, stage } = learning;
  const startButton = createButton(title, ["m", "Enter"], startTraining, {
    class: learning.result ? null : "primary",
    disabled: Boolean(missing || stage),
  });
  const countRows = counts.map((entry) =>
    h("tr", {}, h("td", {}, formatLabel(entry)), h("td", { class: "number" }, entry.count.toLocaleString("en"))),
  );
  if (clicks) countRows.push(h("tr", {}, h("td", {}, "clicks on surfaces"), h("td", { class: "number" }, clicks)));
  const sidebarCard = h(
    "div",
    { class: "card" },
    h("h2", {}, "Your labels"),
    countRows.length ? h("table", {}, countRows) : h("p", { class: "muted" }, "None yet."),
    advice.map((text) => h("p", {}, text)),
    h("p", { class: "muted" }, "Stored in ", h("code", {}, labels)),
    startButton,
  );
  setChildren(element, h("section", { class: "main-panel" }, createMainCard(learning)), h("aside", {}, sidebarCard));
}

export const learnView = {
  title: "Learn",
  element,
  shortcuts: [["A", "Apply the learned model to the footage"]],
  open: refreshState,
  update: renderView,
};
