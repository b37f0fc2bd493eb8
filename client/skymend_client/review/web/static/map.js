// A planar Leaflet map without external tiles. All markers are drawn on one canvas, which scales to 10,000 of them.

import { h } from "/assets/served.js";

const MARKER_PX = 22;
const COLLISION_CELL_PX = MARKER_PX * 1.2;

/** Convert a point [x, y], with y up, to Leaflet's order. */
export const toLatLng = ([x, y]) => [y, x];

/** Create a map in `element`. It has a scale bar if `isMetric`, which means that coordinates are in metres. */
export function createPlanarMap(element, isMetric = true) {
  const options = {
    crs: L.CRS.Simple,
    minZoom: -12,
    maxZoom: 7,
    zoomSnap: 0,
    keyboard: false,
    attributionControl: false,
  };
  const map = L.map(element, { ...options, zoomAnimation: false, fadeAnimation: false });
  if (isMetric) L.control.scale({ imperial: false }).addTo(map);
  new ResizeObserver(() => element.isConnected && map.invalidateSize()).observe(element);
  return map;
}

export function fitMapToPoints(map, points) {
  map.invalidateSize();
  map.fitBounds(
    points.length
      ? points.map(toLatLng)
      : [
          [0, 0],
          [1, 1],
        ],
    { padding: [18, 18], maxZoom: 5, animate: false },
  );
}

/** Defect markers, at most one per grid cell. The selected item has priority, and then the highest grade. */
export class MarkerLayer {
  constructor(map, onSelect) {
    this.map = map;
    this.items = [];
    this.visibleMarkers = [];
    this.selectedItem = null;
    this.canvas = h("canvas", { class: "markers" });
    map.getContainer().append(this.canvas);
    map.on("move zoom resize", () => this.drawMarkers());
    map.on("click", ({ containerPoint }) => {
      const marker = this.visibleMarkers.find(({ point }) => point.distanceTo(containerPoint) < MARKER_PX * 0.7);
      if (marker) onSelect(marker.item);
    });
  }

  /** Each of `items` has `at`, `grade`, `review` and optionally `isDimmed`. `selectedItem` may be null. */
  setItems(items, selectedItem) {
    this.items = [4, 3, 2, 1].flatMap((grade) => items.filter((item) => item.grade === grade));
    this.selectedItem = selectedItem;
    this.drawMarkers();
  }

  drawMarkers() {
    const { x: width, y: height } = this.map.getSize();
    const origin = this.map.latLngToContainerPoint([0, 0]);
    const scale = 2 ** this.map.getZoom();
    const occupiedCells = new Set();
    this.visibleMarkers = [];
    for (const item of this.selectedItem ? [this.selectedItem, ...this.items] : this.items) {
      const x = origin.x + item.at[0] * scale;
      const y = origin.y - item.at[1] * scale;
      const cell =
        Math.floor((x - origin.x) / COLLISION_CELL_PX) * 65536 + Math.floor((y - origin.y) / COLLISION_CELL_PX);
      if (x < 0 || y < 0 || x > width || y > height || occupiedCells.has(cell)) continue;
      occupiedCells.add(cell);
      this.visibleMarkers.push({ item, point: L.point(x, y) });
    }
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = this.canvas.getContext("2d");
    const theme = getComputedStyle(document.body);
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { textAlign: "center", textBaseline: "middle", font: "bold 13px system-ui" });
    for (const { item, point } of this.visibleMarkers.toReversed()) {
      const isRejected = ["rejected", "suppressed"].includes(item.review);
      const isSelected = item === this.selectedItem;
      const radius = isSelected ? MARKER_PX * 0.68 : MARKER_PX * 0.45;
      context.beginPath();
      if (item.review === "unreviewed" || isRejected) context.arc(point.x, point.y, radius, 0, 7);
      else context.rect(point.x - radius, point.y - radius, 2 * radius, 2 * radius);
      context.globalAlpha = item.isDimmed ? 0.35 : 1;
      context.fillStyle = isRejected ? "#dbe1e6" : theme.getPropertyValue(`--grade-${item.grade}`);
      context.fill();
      Object.assign(
        context,
        isSelected ? { lineWidth: 4, strokeStyle: "#00f0ff" } : { lineWidth: 1.5, strokeStyle: "#17232e" },
      );
      context.stroke();
      context.fillStyle = item.grade > 2 && !isRejected ? "#fff" : "#17232e";
      context.fillText(isRejected ? "×" : item.grade, point.x, point.y + 1);
    }
  }
}
