// Formatters and small components that all views share.

import { h } from "/assets/served.js";

/** [minimum duration in seconds, seconds per unit, unit], longest first. */
const DURATION_UNITS = [
  [172800, 86400, "days"],
  [7200, 3600, "h"],
  [120, 60, "min"],
  [0, 1, "s"],
];
const MINUTES_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
export const SECONDS_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const $ = (id) => document.getElementById(id);

/** Diff `children` into the element `id`, so that focus, selection, scroll position and clicks survive a refresh. */
export const patchChildren = (id, ...children) => morphdom($(id), h("div", {}, children), { childrenOnly: true });

export const sumValues = (values) => values.reduce((total, value) => total + value, 0);
export const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (fraction, digits = 1) =>
  fraction == null ? "–" : `${(100 * fraction).toFixed(digits)}%`;
/** A private run's score has a `margin`, the half-width of its 95% confidence interval. */
export const formatAccuracy = ({ balanced_accuracy: accuracy, margin }) =>
  accuracy != null && margin ? `${formatPercent(accuracy, 0)} ± ${(100 * margin).toFixed(0)}` : formatPercent(accuracy);
export const formatSize = (sizeMb) => (sizeMb >= 1000 ? `${(sizeMb / 1000).toFixed(2)} GB` : `${sizeMb.toFixed(1)} MB`);
export const formatDate = (timestamp, format = MINUTES_FORMAT) => format.format(new Date(timestamp));

export function formatDuration(seconds) {
  const [, secondsPerUnit, unit] = DURATION_UNITS.find(([minSeconds]) => Math.max(seconds, 0) >= minSeconds);
  return `${Math.round(seconds / secondsPerUnit)} ${unit}`;
}

/** Convert a terminal message to nodes, with `commands` as <code> and UTC timestamps in the local time zone. */
export function formatMessage(message) {
  const localized = message.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00/g, (timestamp) =>
    Date.parse(timestamp) ? formatDate(timestamp) : timestamp,
  );
  return localized.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export const formatSentence = (message) => formatMessage(`${capitalizeText(message)}.`);

/** `variant` is good, busy, warn, bad or idle. `text` must convey the state without the colour. */
export const createBadge = (variant, text) => h("span", { class: `badge ${variant}` }, text);

export const createHeading = (title, subtitle, ...controls) =>
  h("div", { class: "heading" }, h("h2", {}, title, subtitle && [" ", h("small", {}, subtitle)]), controls);

export const createEmptyState = (title, text, ...children) =>
  h("div", { class: "empty-state" }, h("h3", {}, title), h("p", { class: "muted" }, text), children);

/** The delegated click handler in console.js calls `actions[action](value)`. */
export const createButton = (label, action, value, attributes = {}) =>
  h("button", { type: "button", "data-action": action, "data-value": value, ...attributes }, label);

/** Each of `columns` is [title, class name, function from a row to the cell's content]. See `.stacked` in console.css. */
export function createTable(columns, rows, getRowAttributes = () => ({})) {
  const createCells = (row) =>
    columns.map(([title, className, renderCell]) =>
      h("td", { class: className, "data-title": typeof title === "string" && title }, renderCell(row)),
    );
  const headerRow = h(
    "tr",
    {},
    columns.map(([title, className]) => h("th", { class: className, scope: "col" }, title)),
  );
  const bodyRows = rows.map((row) => h("tr", getRowAttributes(row), createCells(row)));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, headerRow), h("tbody", {}, bodyRows)));
}

export const createProgressBar = (value, max, label) => h("progress", { value, max: max || 1, "aria-label": label });
