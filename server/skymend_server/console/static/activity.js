// The Activity view: the audit trail, newest first.

import { h } from "/assets/served.js";
import { $, SECONDS_FORMAT, createEmptyState, createTable, formatDate, patchChildren } from "./components.js";

const COLUMNS = [
  ["Time", "", (event) => formatDate(event.time, SECONDS_FORMAT)],
  ["Who", "name", (event) => h("b", {}, event.actor)],
  ["What", "wide", (event) => event.action],
  ["Detail", "text wide", (event) => event.detail],
];

export function renderActivity({ state: { events }, lastError }) {
  if (!events) {
    const placeholder = lastError
      ? createEmptyState("No events to show", "They appear once the server answers.")
      : h("div", { class: "empty-state" }, h("progress"));
    return patchChildren("events", placeholder);
  }
  const searchTerms = $("filter").value.toLowerCase().split(/\s+/);
  const matches = events.filter(({ actor, action, detail }) =>
    searchTerms.every((term) => `${actor} ${action} ${detail}`.toLowerCase().includes(term)),
  );
  const hint = ["For older ones, run ", h("code", {}, "skymend server audit --limit 10000"), "."];
  patchChildren("events", matches.length ? createTable(COLUMNS, matches) : createEmptyState("No event matches", hint));
}
