// A confusion matrix. Its counts and its outlined diagonal are readable without colour.

import { h } from "/assets/served.js";
import { formatPercent, sumValues } from "./components.js";

const MAX_ROWS = 40;
const SHADE_COUNT = 4;

/** `predicted` starts with the labels of `truth`, in order. Only the MAX_ROWS rows with the most errors are shown. */
export function createConfusionMatrix(title, { truth, predicted, counts }) {
  const rowTotals = counts.map(sumValues);
  const countErrors = (row) => rowTotals[row] - counts[row][row];
  const rows = [...truth.keys()]
    .sort((a, b) => countErrors(b) - countErrors(a))
    .slice(0, MAX_ROWS)
    .sort((a, b) => a - b);
  const columns = [...predicted.keys()].filter((column) => rows.some((row) => row === column || counts[row][column]));
  const createCell = (row, column) => {
    const count = counts[row][column];
    const className = row === column ? "correct" : count ? "incorrect" : "zero";
    const tooltip = `${count} of ${rowTotals[row]} ${truth[row]} predicted as ${predicted[column]}`;
    return h(
      "td",
      { class: `${className} shade-${Math.ceil((SHADE_COUNT * count) / rowTotals[row])}`, title: tooltip },
      count,
    );
  };
  const createColumnHeader = (column) =>
    h(
      "th",
      { scope: "col" },
      predicted[column].split("/").map((word) => h("div", {}, word)),
    );
  const createRow = (row) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, truth[row].replace("/", " ")),
      columns.map((column) => createCell(row, column)),
      h("td", { class: "recall" }, formatPercent(counts[row][row] / rowTotals[row], 0)),
    );
  const corner = h("td", { class: "corner" }, h("div", {}, "predicted →"), h("div", {}, "true ↓"));
  const headerRow = h(
    "tr",
    {},
    corner,
    columns.map(createColumnHeader),
    h("th", { scope: "col", class: "recall" }, "recall"),
  );
  return h(
    "figure",
    { class: "confusion" },
    h(
      "figcaption",
      {},
      title,
      rows.length < truth.length && h("small", {}, ` the ${MAX_ROWS} of ${truth.length} labels with the most errors`),
    ),
    h(
      "div",
      { class: "scroll", tabindex: 0 },
      h("table", {}, h("thead", {}, headerRow), h("tbody", {}, rows.map(createRow))),
    ),
  );
}
