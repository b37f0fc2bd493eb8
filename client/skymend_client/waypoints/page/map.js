"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = { flight: "#9aa7b1", rejected: "#e07b00", candidate: "#17232e", route: "#0b6580", zone: "#b3261e" };
const SORTIE_COLOURS = ["#0b6580", "#7b3294", "#1c7449", "#c2185b", "#5d4037", "#303f9f"];
const getSortieColour = (number) => SORTIE_COLOURS[number % SORTIE_COLOURS.length];

// Leaflet parses a string as HTML, so untrusted names are passed as elements.
function createTextElement(content) {
  return Object.assign(document.createElement("span"), { textContent: content });
}

function drawMap() {
  const map = L.map("map", { crs: L.CRS.Simple, minZoom: -10, maxZoom: 7, zoomSnap: 0, preferCanvas: true, attributionControl: false });
  const toLatLng = ([east, north]) => [north, east];
  const createLine = (points, label, style) => L.polyline(points.map(toLatLng), style).bindTooltip(createTextElement(label), { sticky: true });
  const createMarker = (point, label, style) => L.circleMarker(toLatLng(point), { fillOpacity: 1, weight: 0, ...style }).bindTooltip(createTextElement(label));
  const getRingStyle = (color) => ({ radius: 4, weight: 2, color, fillColor: "#fff" });

  const allPoints = [...data.flights, ...data.missions].flatMap((line) => line.points).concat(data.targets.map((target) => target.point));
  const fitMap = () => map.invalidateSize({ pan: false }).fitBounds(L.latLngBounds(allPoints.map(toLatLng)), { padding: [64, 30], animate: false });
  fitMap();
  // A printed page has another size, and the browser sends no resize event for it.
  matchMedia("print").addEventListener("change", () => (fitMap(), drawProfile()));

  // Items at one position, such as those of repeated laps, share a label.
  const createStop = ({ point, numbers }, name, colour) => {
    const text = numbers.length > 3 ? `${numbers[0]}, ${numbers[1]} … ${numbers.at(-1)}` : numbers.join(", ");
    const html = createTextElement(text);
    html.style.color = colour;
    const label = L.marker(toLatLng(point), { icon: L.divIcon({ html, className: "item-label", iconAnchor: [-6, 18] }), interactive: false, keyboard: false });
    return [createMarker(point, `${name}, item ${numbers.join(", ")} at ${point[2]} m`, getRingStyle(colour)), label];
  };
  const createArrow = ({ point, heading_deg }, colour) => {
    const html = `<svg viewBox="-7 -7 14 14" style="transform: rotate(${heading_deg}deg)"><path d="M0-7 5 5 0 2-5 5z" fill="${colour}"/></svg>`;
    return L.marker(toLatLng(point), { icon: L.divIcon({ html, className: "direction", iconSize: [14, 14] }), interactive: false, keyboard: false });
  };
  L.control.scale({ imperial: false }).addTo(map);

  const layers = [
    ["No-fly zones", COLOURS.zone, data.zones.map((zone) => L.polygon(zone.map(toLatLng), { color: COLOURS.zone, weight: 1 }))],
    ["Geofence", "#e8a19c", data.fence.map((ring) => L.polygon(ring.map(toLatLng), { color: COLOURS.zone, weight: 1, dashArray: "4", fill: false }))],
    ["Flights", COLOURS.flight, data.flights.map((flight) => createLine(flight.points, flight.name, { color: COLOURS.flight, weight: 1 }))],
    ["Rejected", COLOURS.rejected, data.rejected.map((segment) => createLine(segment.points, `Rejected: ${segment.name}`, { color: COLOURS.rejected, weight: 2.5 }))],
    ["Route", "#8fd5ea", [createLine(data.route, "Route", { color: "#8fd5ea", weight: 7, opacity: 0.7 })]],
    ["Candidates", COLOURS.candidate, data.candidates.map((point) => createMarker(point, `Candidate at ${point[2]} m`, { radius: 1.8, color: COLOURS.candidate }))],
    ...data.missions.map(({ name, points, stops, arrows }, number) => [name, getSortieColour(number), [
      createLine(points, name, { color: getSortieColour(number), weight: 1.5 }),
      ...arrows.map((arrow) => createArrow(arrow, getSortieColour(number))),
      ...stops.flatMap((stop) => createStop(stop, name, getSortieColour(number))),
    ]]),
    ["Targets", COLOURS.zone, data.targets.map((target) => createMarker(target.point, target.name, { radius: 5, color: COLOURS.zone }))],
  ];
  for (const [name, colour, shapes] of layers.filter((layer) => layer[2].length)) {
    const group = L.layerGroup(shapes).addTo(map);
    const checkbox = Object.assign(document.createElement("input"), { type: "checkbox", checked: true });
    checkbox.onchange = () => (checkbox.checked ? group.addTo(map) : group.remove());
    const swatch = document.createElement("i");
    swatch.style.background = colour;
    const label = document.getElementById("layers").appendChild(document.createElement("label"));
    label.append(checkbox, swatch, name);
  }
  for (const { point, label } of data.ground_points) {
    L.circleMarker(toLatLng(point), { radius: 7, color: "#1c7449", fillOpacity: 1 })
      .bindTooltip(createTextElement(label), { permanent: true, direction: "left", offset: [-4, 0], className: "ground-label" }).addTo(map);
  }

  // Labels that would overlap are hidden until the map is zoomed in.
  const hideOverlappingLabels = () => {
    const labels = [...document.querySelectorAll(".item-label")].map((label) => [label, label.getBoundingClientRect()]);
    const visibleBoxes = [];
    for (const [label, box] of labels) {
      const overlaps = visibleBoxes.some((other) => box.left < other.right && other.left < box.right && box.top < other.bottom && other.top < box.bottom);
      label.style.visibility = overlaps ? "hidden" : "";
      if (!overlaps) visibleBoxes.push(box);
    }
  };
  map.on("zoomend moveend", hideOverlappingLabels);
  document.getElementById("layers").addEventListener("change", hideOverlappingLabels);
  hideOverlappingLabels();
}

function computeTicks(low, high, maxCount) {
  const power = 10 ** Math.floor(Math.log10((high - low) / maxCount));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((candidate) => (high - low) / candidate <= maxCount);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => +((first + index) * step).toPrecision(10));
}

function drawProfile() {
  const svg = document.getElementById("profile");
  const appendElement = (tag, attributes, content = "") => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    element.textContent = content;
  };
  const buildProfile = (points, stroke, width) => {
    let distanceM = 0;
    const advance = (point, previous = point) => (distanceM += Math.hypot(point[0] - previous[0], point[1] - previous[1]));
    return { stroke, width, values: points.map((point, index) => [advance(point, points[index - 1]), point[2]]) };
  };
  const series = [
    ...data.flights.filter((flight) => flight.heights).map((flight) => buildProfile(flight.points, COLOURS.flight, 1)),
    ...data.missions.map((mission, number) => buildProfile(mission.points, getSortieColour(number), 2.5)),
  ];
  const values = series.flatMap((profile) => profile.values);
  const findExtreme = (select, axis) => values.reduce((best, value) => select(best, value[axis]), values[0][axis]);
  const [maxDistanceM, low, high] = [findExtreme(Math.max, 0) + 1, findExtreme(Math.min, 1) - 5, findExtreme(Math.max, 1) + 5];
  const [left, right, top, bottom] = [52, svg.clientWidth - 24, 8, 198];
  const scaleX = (metres) => left + (metres / maxDistanceM) * (right - left);
  const scaleY = (height) => bottom - ((height - low) / (high - low)) * (bottom - top);

  svg.setAttribute("viewBox", `0 0 ${svg.clientWidth} 220`);
  svg.replaceChildren();
  for (const height of computeTicks(low, high, 6)) {
    appendElement("line", { x1: left, x2: right, y1: scaleY(height), y2: scaleY(height), stroke: "#dbe1e6" });
    appendElement("text", { x: left - 6, y: scaleY(height) + 4, "text-anchor": "end" }, `${height} m`);
  }
  for (const metres of computeTicks(0, maxDistanceM, Math.max(2, (right - left) / 90))) {
    appendElement("text", { x: scaleX(metres), y: bottom + 17, "text-anchor": "middle" }, `${metres.toLocaleString("en")} m`);
  }
  for (const { stroke, width, values } of series) {
    const points = values.map(([metres, height]) => `${scaleX(metres).toFixed(1)},${scaleY(height).toFixed(1)}`).join(" ");
    appendElement("polyline", { points, stroke, "stroke-width": width, fill: "none" });
  }
}

drawMap();
drawProfile();
addEventListener("resize", drawProfile);
