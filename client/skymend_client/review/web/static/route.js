// The Route view: the proposed route over the flight tracks, and its mission files.

import { appendToken, fetchJson, h, setChildren } from "/assets/served.js";
import { MarkerLayer, createPlanarMap, fitMapToPoints, toLatLng } from "./map.js";
import {
  askQuestion,
  createButton,
  createEmptyState,
  createProgressCard,
  formatCount,
  runAction,
  shell,
} from "./shell.js";

const APPLICATIONS_BY_SUFFIX = {
  plan: "QGroundControl, PX4",
  waypoints: "Mission Planner, ArduPilot",
  kmz: "DJI",
  csv: "Litchi",
  kml: "Google Earth",
  gpx: "GPS tools",
  geojson: "QGIS",
};
const LINE_STYLES = {
  flight: { color: "#566573", weight: 1.5 },
  rejected: { color: "#b3261e", weight: 2, dashArray: "2 5" },
  route: { color: "#0b6580", weight: 4 },
};
const WAYPOINT_STYLE = {
  radius: 3.5,
  weight: 2,
  color: "#0b6580",
  fillColor: "#fff",
  fillOpacity: 1,
  interactive: false,
};
const NO_FLY_WARNING = "A plan made here knows no no-fly zones: for those, run skymend waypoints --revisit.";
const element = h("div");
const MAX_LISTED_IDS = 40;
let map = null;
let renderedVersion = null; // Of the inspection.

async function planRevisit(hasPlan) {
  const text = "The new plan visits the listed defects. The limits and no-fly zones of the current one are not kept.";
  if (hasPlan && (await askQuestion("Replace the plan?", text, { k: "Keep it", r: "Replace it" })) !== "r") return;
  setChildren(element, createProgressCard("Planning", "Finding a route to the defects over ground already flown."));
  try {
    await fetchJson("/api/route", { replace: hasPlan });
  } finally {
    await showRoute();
  }
}

const createMissionRow = (name) =>
  h(
    "tr",
    {},
    h("td", {}, h("a", { href: appendToken(`/missions/${encodeURIComponent(name)}`), download: name }, name)),
    h("td", { class: "muted" }, APPLICATIONS_BY_SUFFIX[name.split(".").at(-1)]),
  );

const formatSortie = (sortie) =>
  `${sortie.name}: ${Math.round(sortie.length_m).toLocaleString("en")} m, ${formatCount(Math.ceil(sortie.duration_s / 60), "minute")}, ${formatCount(sortie.items, "item")}`;

/** Return the listed defects that the mission visits and omits, and the ids that it visits needlessly. */
function compareWithMission(index, visitedIds) {
  const visited = new Set(visitedIds);
  const items = index.defects
    .map(([id, at, grade, review]) => ({ id, at, grade, review, isDimmed: !visited.has(id) }))
    .filter((item) => !["rejected", "suppressed"].includes(item.review));
  const listedIds = new Set(items.map((item) => item.id));
  return {
    items,
    visitedIds: items.filter((item) => !item.isDimmed).map((item) => item.id),
    omittedIds: items.filter((item) => item.isDimmed).map((item) => item.id),
    needlessIds: visitedIds.filter((id) => !listedIds.has(id)),
  };
}

const formatIds = (ids) =>
  ids.toSorted().slice(0, MAX_LISTED_IDS).join(", ") + (ids.length > MAX_LISTED_IDS ? ", …" : "");

function createVisitSummary({ items, visitedIds, omittedIds, needlessIds }) {
  const createList = (id, text, ids, attributes) =>
    ids.length > 0 && h("p", { id, ...attributes }, text, formatIds(ids));
  return [
    h("h3", {}, `It visits ${visitedIds.length.toLocaleString("en")} of ${formatCount(items.length, "listed defect")}`),
    createList("visited", "Visited: ", visitedIds),
    createList("omitted", "Not visited, and faint on the map: ", omittedIds, { class: "muted" }),
    createList("needless", "Still visited, but no longer listed: ", needlessIds, { class: "notice" }),
  ];
}

async function showRoute() {
  const { can_plan: canPlan, route } = await fetchJson("/api/route");
  const index = canPlan && (await fetchJson("/api/defects"));
  const visits = index && route && compareWithMission(index, route.visited);
  const isStale = visits && visits.needlessIds.length > 0;
  renderedVersion = index?.version;
  const planButton =
    canPlan &&
    createButton(route ? "Plan a revisit again" : "Plan a revisit", ["p"], () => planRevisit(Boolean(route)), {
      class: route && !isStale ? null : "primary",
    });
  if (!route) {
    const text = canPlan
      ? `Plan a mission to the remaining defects, over ground already flown. ${NO_FLY_WARNING}`
      : "Make one from flight logs with skymend waypoints LOG... --out DIR, and give that directory to skymend review as --route.";
    return setChildren(element, createEmptyState("No route yet", text, planButton));
  }
  const mapElement = h("div", { class: "map tall", "aria-label": "Map of the route" });
  const createLegendEntry = (kind, text) =>
    route.lines.some((line) => line.kind === kind) &&
    h("p", { class: "legend-entry" }, h("span", { class: `swatch ${kind}` }), text);
  const waypoints = route.lines.filter((line) => line.kind === "route").flatMap((line) => line.points);
  const sidebar = h(
    "aside",
    {},
    h(
      "div",
      { class: "card" },
      h("h2", {}, "Proposed route"),
      route.sorties.map((sortie) => h("p", {}, formatSortie(sortie))),
      createLegendEntry("route", "Route"),
      createLegendEntry("flight", "Flown"),
      createLegendEntry("rejected", "Flown, and left out as an error"),
      visits && createVisitSummary(visits),
      route.notes.map((warning) => h("p", { class: "notice" }, warning)),
      h("table", { class: "missions" }, route.missions.map(createMissionRow)),
      h("p", { class: "muted" }, "Check the route and its heights in your ground station before you fly."),
      planButton,
      canPlan && h("p", { class: "muted" }, NO_FLY_WARNING),
    ),
  );
  map?.remove();
  setChildren(element, h("div", { class: "split" }, h("div", { class: "card" }, mapElement), sidebar));
  map = createPlanarMap(mapElement);
  fitMapToPoints(
    map,
    route.lines.flatMap((line) => line.points),
  );
  for (const { kind, points } of route.lines) {
    L.polyline(points.map(toLatLng), { ...LINE_STYLES[kind], className: `line-${kind}`, interactive: false }).addTo(
      map,
    );
  }
  for (const waypoint of waypoints) L.circleMarker(toLatLng(waypoint), WAYPOINT_STYLE).addTo(map);
  if (waypoints.length)
    L.tooltip(toLatLng(waypoints[0]), { content: "Start", permanent: true, direction: "top" }).addTo(map);
  if (index?.located) await drawInspection(index, visits.items, waypoints);
}

/** Add the inspection's mosaic and the markers of `listedItems` to the map. */
async function drawInspection(index, listedItems, waypoints) {
  const backdrop = await fetchJson("/api/backdrop");
  if (backdrop) {
    L.imageOverlay(appendToken(`/media/${backdrop.path}`), backdrop.corners.map(toLatLng), {
      pane: "tilePane",
      opacity: 0.55,
    }).addTo(map);
  }
  const items = listedItems.filter((item) => item.at);
  new MarkerLayer(map, () => {}).setItems(items, null);
  fitMapToPoints(map, [...waypoints, ...index.path, ...items.map((item) => item.at)]);
}

export const routeView = {
  title: "Route",
  element,
  shortcuts: [["P", "Plan a revisit of the defects"]],
  open: showRoute,
  update: () => renderedVersion < shell.state.inspection?.version && runAction(showRoute),
};
