// A zoomable stack of image layers. One pointer taps or drags, and two fingers pan and pinch.

import { h } from "/assets/served.js";
import { createButton } from "./shell.js";

const MAX_ZOOM = 8;
const TAP_TOLERANCE_PX = { mouse: 4, pen: 6, touch: 10 };

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Resolves to a decoded <img>. Its `naturalWidth` is 0 if `url` could not be loaded. */
export async function loadImage(url, alt = "") {
  const image = h("img", { src: url, alt, draggable: "false" });
  await image.decode().catch(() => {});
  return image;
}

export class Viewport {
  /**
   * `handlers` has `onTap(point, event)` and `onZoom()`, and optionally `onHover(point)`, `onDragStart(point, event)`,
   * `onDragEnd()` and `onDragCancel()`. A drag pans unless `onDragStart` returns true. Points are in image pixels.
   */
  constructor(handlers) {
    this.handlers = handlers;
    this.layers = h("div", { class: "layers" });
    this.element = h("div", { class: "viewport" }, this.layers);
    this.pointers = new Map(); // The client position of each pointer that is down.
    this.gesture = null; // "press", "drag", "pan" or "pinch".
    this.zoom = 1;
    this.layers.addEventListener("pointerdown", (event) => this.handlePointerDown(event));
    this.layers.addEventListener("pointermove", (event) => this.handlePointerMove(event));
    for (const eventType of ["pointerup", "pointercancel"])
      this.layers.addEventListener(eventType, (event) => this.handlePointerUp(event));
    this.layers.addEventListener("contextmenu", (event) => event.preventDefault());
    this.element.addEventListener("wheel", (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.setZoom(this.zoom * Math.exp(-clamp(event.deltaY, -40, 40) / 100), [event.clientX, event.clientY]);
    });
  }

  /** Show `image`, of `size`, under `overlays`. */
  showLayers(image, size, ...overlays) {
    this.size = size;
    this.layers.style.setProperty("--aspect-ratio", size[0] / size[1]);
    const errorNotice = !image.naturalWidth && h("p", { class: "notice error" }, "This image is missing.");
    this.layers.replaceChildren(...[errorNotice || image, ...overlays].filter(Boolean));
    this.setZoom(1);
  }

  /** Zoom so that the image stays fixed under the client position `anchor`, which defaults to the centre. */
  setZoom(zoom, anchor) {
    const frame = this.element.getBoundingClientRect();
    const [x, y] = anchor ?? [frame.left + frame.width / 2, frame.top + frame.height / 2];
    const before = this.layers.getBoundingClientRect();
    const hasChanged = this.zoom !== clamp(zoom, 1, MAX_ZOOM);
    this.zoom = clamp(zoom, 1, MAX_ZOOM);
    this.layers.style.setProperty("--zoom", this.zoom);
    this.element.classList.toggle("zoomed", this.zoom > 1);
    if (!hasChanged) return;
    const after = this.layers.getBoundingClientRect();
    this.element.scrollBy(
      after.left + ((x - before.left) * after.width) / before.width - x,
      after.top + ((y - before.top) * after.height) / before.height - y,
    );
    this.handlers.onZoom();
  }

  /** The button doubles the zoom, and then brings the element `getTarget()` to the centre. */
  createZoomButton(getTarget) {
    const cycleZoom = () => {
      this.setZoom(this.zoom < 4 ? 2 * this.zoom : 1);
      getTarget()?.scrollIntoView({ block: "center", inline: "center", container: "nearest" });
    };
    return createButton(`Zoom ${Number(this.zoom.toFixed(1))}×`, ["f"], cycleZoom, { "data-repeatable": true });
  }

  /** Return the CSS position of the image's pixel [x, y]. */
  getPosition([x, y]) {
    return { left: `${(100 * x) / this.size[0]}%`, top: `${(100 * y) / this.size[1]}%` };
  }

  toImagePoint([x, y]) {
    const box = this.layers.getBoundingClientRect();
    const fractions = [(x - box.left) / box.width, (y - box.top) / box.height];
    return fractions.map((fraction, axis) => clamp(fraction * this.size[axis], 0, this.size[axis] - 0.01));
  }

  handlePointerDown(event) {
    this.layers.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, [event.clientX, event.clientY]);
    if (this.gesture === "drag") this.handlers.onDragCancel();
    this.gesture = this.pointers.size > 1 ? "pinch" : "press";
  }

  handlePointerMove(event) {
    const position = [event.clientX, event.clientY];
    const previous = this.pointers.get(event.pointerId);
    if (previous && this.gesture === "press") {
      const distance = Math.hypot(position[0] - previous[0], position[1] - previous[1]);
      if (distance < (TAP_TOLERANCE_PX[event.pointerType] ?? TAP_TOLERANCE_PX.mouse)) return;
      const isDrag = event.buttons === 1 && this.handlers.onDragStart?.(this.toImagePoint(previous), event);
      this.gesture = isDrag ? "drag" : "pan";
    }
    if (!previous || this.gesture === "drag") return this.handlers.onHover?.(this.toImagePoint(position));
    this.pointers.set(event.pointerId, position);
    const pointerCount = this.pointers.size;
    this.element.scrollBy((previous[0] - position[0]) / pointerCount, (previous[1] - position[1]) / pointerCount);
    const other = [...this.pointers.values()].find((value) => value !== position);
    if (!other) return;
    const getSpan = ([x, y]) => Math.hypot(x - other[0], y - other[1]) + 1;
    const midpoint = [(position[0] + other[0]) / 2, (position[1] + other[1]) / 2];
    this.setZoom((this.zoom * getSpan(position)) / getSpan(previous), midpoint);
  }

  handlePointerUp(event) {
    const position = this.pointers.get(event.pointerId);
    if (!this.pointers.delete(event.pointerId)) return;
    if (this.gesture === "drag") this.handlers.onDragEnd();
    if (this.gesture === "press" && event.type === "pointerup") this.handlers.onTap(this.toImagePoint(position), event);
    if (!this.pointers.size) this.gesture = null;
  }
}
