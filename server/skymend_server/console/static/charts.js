// Learning curves: accuracy and loss by round, for one training stage at a time.

import { h, setChildren } from "/assets/served.js";
import { $, capitalizeText, createEmptyState, createHeading, formatPercent, patchChildren } from "./components.js";

const COLOURS = ["#0b6580", "#c9541c", "#4c7a1f", "#7b3fa0", "#8a5700", "#17232e", "#b3266e"];
/** Series also differ in their dash pattern, for readers who cannot distinguish the colours. */
const DASH_PATTERNS = [[], [7, 4], [2, 3]];
const METRICS = {
  accuracy: {
    formatTick: (value) => `${+(100 * value).toFixed(1)}%`,
    formatValue: formatPercent,
    getRange: (plot, min) => [Math.max(0, Math.min(0.9, Math.floor(10 * min - 0.1) / 10)), 1],
  },
  loss: {
    formatTick: (value) => String(+value.toPrecision(3)),
    formatValue: (value) => value.toPrecision(3),
    getRange: (plot, min, max) => [Math.min(0, min), 1.08 * max || 1],
  },
};
const HEIGHT_PX = 165;
const AXIS_STYLE = {
  stroke: "#56646f",
  font: "12px system-ui",
  grid: { stroke: "#e8ecef", width: 1 },
  ticks: { show: false },
};
const cardsById = new Map();

function initializeCard(id) {
  const card = { selectedStage: "", renderedState: "", plots: [] };
  cardsById.set(id, card);
  setChildren($(id), h("div", { id: `${id}-head` }), h("div", { id: `${id}-plots`, class: "plots" }));
  $(id).addEventListener("click", ({ target }) => {
    if (!target.dataset.stage) return;
    card.selectedStage = target.dataset.stage;
    card.renderAgain();
  });
  new ResizeObserver(() => card.plots.forEach(resizePlot)).observe($(id));
  return card;
}

/** Render `curves` into the card `id`. It follows the latest stage of a live run until the user selects a stage. */
export function renderCurves(
  id,
  curves,
  sourceName,
  emptyText = "This model's run recorded none, as private runs do.",
) {
  const card = cardsById.get(id) ?? initializeCard(id);
  card.renderAgain = () => renderCurves(id, curves, sourceName, emptyText);
  const stages = Object.keys(curves);
  const latestStage = sourceName === "this run" ? stages.at(-1) : stages.findLast((name) => curves[name].accuracy);
  const stage = stages.includes(card.selectedStage) ? card.selectedStage : (latestStage ?? stages[0]);
  const stageButtons = stages.map((name) =>
    h("button", { "data-stage": name, "aria-pressed": String(name === stage) }, capitalizeText(name)),
  );
  const heading = createHeading(
    "By round",
    stage && `${sourceName}, on training images`,
    h("span", { class: "choices" }, stageButtons),
  );
  patchChildren(`${id}-head`, heading, !stage && createEmptyState("No curves", emptyText));

  const serializedState = JSON.stringify([stage, curves[stage]]);
  if (serializedState === card.renderedState) return;
  card.plots.forEach((plot) => plot.destroy());
  const metricNames = Object.keys(METRICS).filter((name) => curves[stage]?.[name]);
  const figures = metricNames.map((name) => h("figure", {}, h("figcaption", {}, capitalizeText(name))));
  setChildren($(`${id}-plots`), figures);
  card.plots = metricNames.map((name, index) => createPlot(figures[index], METRICS[name], curves[stage][name]));
  card.renderedState = serializedState;
}

function resizePlot(plot) {
  const width = plot.root.parentElement.clientWidth;
  if (width && width !== plot.width) plot.setSize({ width, height: HEIGHT_PX });
}

function createPlot(figure, { formatTick, formatValue, getRange }, valuesByObject) {
  const roundCount = Math.max(...Object.values(valuesByObject).map((values) => values.length));
  const rounds = Array.from({ length: roundCount }, (_, index) => index + 1);
  const series = Object.entries(valuesByObject).map(([name, values], index) => ({
    label: name === "all" ? "all objects" : name,
    stroke: COLOURS[index % COLOURS.length],
    dash: DASH_PATTERNS[index % DASH_PATTERNS.length],
    width: 2,
    points: { show: rounds.length <= 12, size: 5, fill: COLOURS[index % COLOURS.length] },
    value: (plot, value) => formatValue(value ?? values.at(-1)), // Without a hover, the legend shows the last value.
  }));
  const options = {
    width: figure.clientWidth,
    height: HEIGHT_PX,
    padding: [8, 10, 0, 0],
    cursor: { y: false, drag: { x: false } },
    legend: { markers: { dash: (plot, index) => ["solid", "dashed", "dotted"][(index - 1) % DASH_PATTERNS.length] } },
    scales: { x: { time: false, range: [1, Math.max(rounds.length, 2)] }, y: { range: getRange } },
    axes: [
      { ...AXIS_STYLE, size: 24, space: 32, incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500] },
      { ...AXIS_STYLE, size: 48, values: (plot, values) => values.map(formatTick) },
    ],
    series: [{ label: "stage round", value: (plot, round) => round ?? rounds.length }, ...series],
  };
  const data = [
    rounds,
    ...Object.values(valuesByObject).map((values) => rounds.map((round) => values[round - 1] ?? null)),
  ];
  return new uPlot(options, data, figure);
}
