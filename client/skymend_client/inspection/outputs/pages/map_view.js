// The interactive map. An item has an SVG `path` and its `bounds` (left, top, right, bottom) in map coordinates.
const MAX_PIN_COUNT = 120;
const MAX_HALO_COUNT = 1000;
const PIN_SPACING_PX = 26;
const PIN_DIGIT_PX = 8;
const CLICK_TOLERANCE_PX = 8;
const data = JSON.parse(document.getElementById("data").textContent);
const baseLayers = document.getElementById("base-layers");

/** String children become text nodes, so that no name is parsed as markup. */
function createElement(tag, attributes, ...children) {
  const isSvg = ["svg", "g", "use", "path", "rect", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Draw the filtered items of `lists`, with the first list on top. One path per tone keeps 10,000 items fast. */
function renderShapes(lists) {
  return [...lists].reverse().map((list) => {
    const paths = new Map();
    for (const { tone, path } of [...list.filteredItems].reverse()) paths.set(tone, (paths.get(tone) ?? "") + path);
    const isDense = list.filteredItems.length > MAX_HALO_COUNT;
    const halos = list === lists[0] && !isDense ? [createElement("path", { class: "halo", d: [...paths.values()].join("") })] : [];
    return createElement("g", { class: `shapes shapes-${list.id}${isDense ? " dense" : ""}` }, ...halos, ...[...paths].map(([tone, d]) => createElement("path", { class: tone, d })));
  });
}

const getAnchor = ({ path, bounds: [left, top, right, bottom] }) => {
  const [x, y] = path.match(/-?\d+/g).map(Number);
  // The centre of a long or bent outline's box may lie far from the outline, so such an item is marked on a vertex.
  return isPointInItem({ path }, (left + right) / 2, (top + bottom) / 2, 0) ? [(left + right) / 2, (top + bottom) / 2] : [x, y];
};

const hitTestContext = document.createElement("canvas").getContext("2d");
function isPointInItem({ path }, x, y, tolerance) {
  const shape = new Path2D(path);
  hitTestContext.lineWidth = 2 * tolerance || 1;
  return hitTestContext.isPointInPath(shape, x, y) || hitTestContext.isPointInStroke(shape, x, y);
}

function createMap(lists, selectItem) {
  const unit = data.unitsPerMetre ?? 1;
  const toLatLng = (x, y) => L.latLng(-y / unit, x / unit);
  const toLatLngBounds = ([left, top, right, bottom]) => L.latLngBounds(toLatLng(left, top), toLatLng(right, bottom));
  const shapes = createElement("g", {});
  const highlight = createElement("path", { class: "highlight" });
  const [left, top, right, bottom] = data.bounds;
  const overlay = createElement("svg", { viewBox: `${left} ${top} ${right - left} ${bottom - top}`, class: "overlay" }, baseLayers, shapes, highlight);
  document.getElementById("static-map").remove();
  document.getElementById("map").hidden = false;
  const options = { crs: L.CRS.Simple, minZoom: -14, maxZoom: 7, zoomSnap: 0, attributionControl: false, scrollWheelZoom: false, zoomAnimation: false };
  const map = L.map("map", options).fitBounds(toLatLngBounds(data.bounds), { padding: [12, 12] });
  map.on("focus", () => map.scrollWheelZoom.enable()).on("blur", () => map.scrollWheelZoom.disable());
  L.svgOverlay(overlay, toLatLngBounds(data.bounds)).addTo(map);
  if (data.unitsPerMetre) L.control.scale({ imperial: false }).addTo(map);
  for (const [index, name] of (data.regions.length <= 12 ? data.regions : []).entries()) {
    L.tooltip(toLatLng(...data.regionAnchors[index]), { content: createElement("span", {}, name), permanent: true, direction: "center", opacity: 0.8 }).addTo(map);
  }
  for (const checkbox of document.querySelectorAll(".layer input")) {
    checkbox.hidden = false;
    checkbox.onchange = () => baseLayers.querySelector(`.${checkbox.id}`).setAttribute("display", checkbox.checked ? "inline" : "none");
  }

  const findItemsIn = (list, [x0, y0, x1, y1]) => list.filteredItems.filter(({ path, bounds }) => path && bounds[0] <= x1 && bounds[2] >= x0 && bounds[1] <= y1 && bounds[3] >= y0);
  map.on("click", ({ latlng }) => {
    const [x, y] = [latlng.lng * unit, -latlng.lat * unit];
    const tolerance = (CLICK_TOLERANCE_PX * unit) / 2 ** map.getZoom();
    const candidates = lists.flatMap((list) => findItemsIn(list, [x - tolerance, y - tolerance, x + tolerance, y + tolerance]));
    const item = candidates.find((candidate) => isPointInItem(candidate, x, y, tolerance));
    if (item) selectItem(item, false);
  });

  const pins = L.layerGroup().addTo(map);
  let selectedItem = null;
  /** Mark the first items in the viewport with their rank. A pin that would hide an earlier one is left out. */
  function drawPins() {
    pins.clearLayers();
    const view = map.getBounds();
    const items = findItemsIn(lists[0], [view.getWest(), -view.getNorth(), view.getEast(), -view.getSouth()].map((value) => value * unit));
    const points = [];
    const spacing = PIN_SPACING_PX + PIN_DIGIT_PX * Math.max(0, String(lists[0].items.length).length - 2);
    for (const item of [...items.filter((item) => item === selectedItem), ...items.slice(0, MAX_PIN_COUNT)]) {
      const position = toLatLng(...getAnchor(item));
      const point = map.project(position);
      if (points.some((other) => other.distanceTo(point) < spacing)) continue;
      points.push(point);
      const html = createElement("span", { class: `grade pin ${item.tone}${item === selectedItem ? " selected" : ""}` }, item.index + 1);
      L.marker(position, { icon: L.divIcon({ className: "", html, iconSize: [0, 0] }), keyboard: false }).on("click", () => selectItem(item, false)).addTo(pins);
    }
  }
  map.on("moveend", drawPins);
  return {
    showItems() {
      shapes.replaceChildren(...renderShapes(lists));
      drawPins();
    },
    highlightItem(item, shouldZoom) {
      selectedItem = item;
      highlight.setAttribute("d", item?.path ?? "");
      if (shouldZoom && item.path) map.fitBounds(toLatLngBounds(item.bounds).pad(item.list === lists[0] ? 1.5 : 0.3), { maxZoom: data.unitsPerMetre ? 4.5 : 0.5, animate: false });
      else drawPins();
    },
  };
}
