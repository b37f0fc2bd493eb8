// An image with a binary mask overlay. A click proposes an outline, and a brush edits it, by pointer or keyboard.

import { fetchJson, h } from "/assets/served.js";
import { createButton, runAction, shell, showStatus } from "./shell.js";
import { Viewport, clamp } from "./viewport.js";

const EDGE_COLOUR = 0xff_ff_f0_00; // ABGR cyan, which contrasts with roofs, roads and lawns.
const FILL_COLOUR = 0x48_ff_ff_ff;
const KEY_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const TOOL_TITLES = { auto: "Click: outline", crack: "Click: crack", area: "Click: area", brush: "Click: brush" };

export const BRUSH_SHORTCUTS = [
  ["← ↑ ↓ →", "Move the brush; finely with Shift"],
  ["Space", "Put the brush down, or lift it"],
  ["K", "Outline the damage under the brush, as a click does"],
  ["T", "What a click does: outline, trace a crack, fill an area, or paint"],
  ["E", "Erase, or paint again"],
  ["Delete", "Clear the mask"],
  ["+ -", "Brush size"],
  ["F", "Zoom"],
  ["Enter", "Save the mask"],
  ["Esc", "Discard the changes"],
];

export class MaskEditor {
  /** `onChange` is called whenever the editing mode, the mask or a tool setting changes. */
  constructor(onChange) {
    this.onChange = onChange;
    this.canvas = h("canvas");
    this.brushCursor = h("div", { class: "brush" });
    this.viewport = new Viewport({
      onTap: (point, event) => this.handleTap(point, event),
      onHover: (point) => this.isEditing && this.moveBrush(point),
      onDragStart: (point, event) => this.startStroke(point, event),
      onDragEnd: () => this.setBrushDown(false),
      onDragCancel: () => this.undoStroke(),
      onZoom: () => this.isEditing && this.onChange(),
    });
    this.element = this.viewport.element;
    this.isEditing = false;
    this.history = [];
  }

  get hasUnsavedStrokes() {
    return this.isEditing && this.history.length > 0;
  }

  /**
   * `maskImage` is a loaded image or null. `source` names the image to /api/outlines, and may preset its `shape`.
   * `overlay` is an element to show between `image` and the mask.
   */
  showImage(image, [width, height], maskImage, source, overlay = null) {
    Object.assign(this.canvas, { width, height });
    Object.assign(this, { width, height, source, history: [], position: [width / 2, height / 2] });
    this.radius = Math.max(2, width / 40);
    this.loadMask(maskImage);
    this.cancelEditing();
    this.viewport.showLayers(image, [width, height], overlay, this.canvas, this.brushCursor);
  }

  loadMask(maskImage) {
    const context = this.canvas.getContext("2d", { willReadFrequently: true });
    context.clearRect(0, 0, this.width, this.height);
    if (maskImage?.naturalWidth) context.drawImage(maskImage, 0, 0);
    this.imageData = context.getImageData(0, 0, this.width, this.height);
    const { data } = this.imageData;
    this.mask = new Uint8Array(this.width * this.height);
    for (let index = 0; index < this.mask.length; index++) this.mask[index] = data[4 * index] > 0;
  }

  startEditing(tool = "brush") {
    Object.assign(this, { isEditing: true, isErasing: false, isBrushDown: false, tool });
    this.drawMask();
    this.notifyChange();
  }

  /** Leave editing mode and discard all strokes. */
  cancelEditing() {
    this.mask = this.history[0]?.mask ?? this.mask;
    Object.assign(this, { isEditing: false, isBrushDown: false, history: [], keptPoints: [] });
    this.viewport.setZoom(1);
    this.drawMask();
    this.notifyChange();
  }

  pushHistory() {
    this.history.push({ mask: this.mask.slice(), keptPoints: this.keptPoints });
  }

  /** Revert the last stroke or click. Returns false outside editing mode, where undo applies to saved actions. */
  undoStroke() {
    if (!this.isEditing) return false;
    Object.assign(this, this.history.pop(), { isBrushDown: false });
    this.drawMask();
    this.notifyChange();
    return true;
  }

  clearMask() {
    this.pushHistory();
    Object.assign(this, { mask: new Uint8Array(this.mask.length), isErasing: false, isBrushDown: false });
    this.drawMask();
    this.notifyChange();
  }

  /** Outside editing mode, a finger pans or scrolls. */
  startStroke(point, event) {
    if (!this.isEditing && event.pointerType === "touch") return false;
    if (!this.isEditing) this.startEditing();
    this.moveBrush(point);
    this.setBrushDown(true);
    return true;
  }

  handleTap(point, event) {
    if (!this.isEditing) this.startEditing(this.source.shape ?? "auto");
    this.moveBrush(point);
    if (this.tool !== "brush") return runAction(() => this.proposeOutline(event.shiftKey || event.button === 2));
    this.setBrushDown(true);
    this.setBrushDown(false);
  }

  /** Add the damage under the brush to the mask, or remove it. */
  async proposeOutline(isRemoving) {
    const point = this.position;
    const remove = isRemoving || this.isErasing;
    const shape = this.tool === "brush" ? "auto" : this.tool;
    const request = { ...this.source, shape, point, remove, runs: this.encodeRuns(), kept: this.keptPoints };
    const { runs } = await fetchJson("/api/outlines", request);
    if (!this.history.length) showStatus("Click to add more. To remove a part, Shift-click it or choose Erase.");
    this.pushHistory();
    if (!remove) this.keptPoints = [...this.keptPoints, point];
    this.mask = new Uint8Array(this.mask.length);
    for (let index = 0; index < runs.length; index += 2) this.mask.fill(1, runs[index], runs[index + 1]);
    const changedRows = [...new Set(runs).symmetricDifference(new Set(request.runs))]
      .map((index) => Math.floor(index / this.width))
      .sort((a, b) => a - b);
    if (changedRows.length)
      this.drawMask([0, Math.max(changedRows[0] - 4, 0), this.width, Math.min(changedRows.at(-1) + 5, this.height)]);
    this.notifyChange();
  }

  /** Return the flat indices at which the mask changes, starting from 0. */
  encodeRuns() {
    const runs = [];
    for (let index = this.mask.indexOf(1); index >= 0; index = this.mask.indexOf(1 - (runs.length % 2), index))
      runs.push(index);
    return runs;
  }

  createToolbar() {
    const updateSettings = (settings) => Object.assign(this, settings).notifyChange();
    const scaleBrush = (factor) => updateSettings({ radius: clamp(this.radius * factor, 1, this.width / 4) });
    const tools = Object.keys(TOOL_TITLES);
    const selectNextTool = () => updateSettings({ tool: tools[(tools.indexOf(this.tool) + 1) % tools.length] });
    const repeatable = { "data-repeatable": true };
    return [
      createButton(TOOL_TITLES[this.tool], ["t"], selectNextTool, repeatable),
      createButton("Erase", ["e"], () => updateSettings({ isErasing: !this.isErasing }), {
        "aria-pressed": `${this.isErasing}`,
      }),
      createButton("Clear", ["Delete", "Backspace"], () => this.clearMask()),
      createButton("", ["-"], () => scaleBrush(1 / 1.4), {
        "aria-label": "Finer",
        title: "A finer brush",
        ...repeatable,
      }),
      createButton("", ["+", "="], () => scaleBrush(1.4), {
        "aria-label": "Wider",
        title: "A wider brush",
        ...repeatable,
      }),
      this.viewport.createZoomButton(() => this.brushCursor),
      createButton("Cancel", ["Escape"], () => this.cancelEditing()),
    ];
  }

  handleKey({ key, shiftKey }) {
    if (this.isEditing && key.toLowerCase() === "k") return runAction(() => this.proposeOutline(false));
    if (!this.isEditing || !(key === " " || KEY_DIRECTIONS[key])) return false;
    if (key === " ") this.setBrushDown(!this.isBrushDown);
    else
      this.moveBrush(
        this.position.map((value, axis) => value + KEY_DIRECTIONS[key][axis] * (shiftKey ? 1 : this.radius)),
      );
    this.brushCursor.scrollIntoView({ block: "nearest", inline: "nearest" });
    return true;
  }

  /** Return the mask as a base64 PNG. */
  encodeMask() {
    const canvas = h("canvas", { width: this.width, height: this.height });
    const colours = Uint32Array.from(this.mask, (isSet) => (isSet ? 0xffffffff : 0xff000000));
    canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colours.buffer), this.width), 0, 0);
    return canvas.toDataURL().split(",")[1];
  }

  notifyChange() {
    this.element.classList.toggle("editing", this.isEditing);
    this.element.classList.toggle("outlining", this.isEditing && this.tool !== "brush");
    this.moveBrush(this.position);
    this.onChange();
    shell.updateUndoButton();
  }

  setBrushDown(isDown) {
    this.isBrushDown = isDown && this.isEditing;
    if (this.isBrushDown) this.pushHistory();
    this.notifyChange();
  }

  /** Move the brush to [x, y], in image pixels, and paint along the way if it is down. */
  moveBrush([x, y]) {
    const previousPosition = this.position;
    this.position = [clamp(x, 0, this.width), clamp(y, 0, this.height)];
    const [left, top] = [this.position[0] / this.width, this.position[1] / this.height].map(
      (fraction) => `${100 * fraction}%`,
    );
    Object.assign(this.brushCursor.style, { left, top, width: `${(200 * this.radius) / this.width}%` });
    this.brushCursor.classList.toggle("down", this.isBrushDown);
    if (this.isBrushDown) this.paintSegment(previousPosition, this.position);
  }

  /** Set or erase every mask pixel within the brush radius of the segment. */
  paintSegment([x0, y0], [x1, y1]) {
    const dx = x1 - x0;
    const dy = y1 - y0;
    const getLowerBound = (a, b) => Math.max(Math.floor(Math.min(a, b) - this.radius - 4), 0);
    const getUpperBound = (a, b, limit) => Math.min(Math.ceil(Math.max(a, b) + this.radius + 4), limit);
    const box = [
      getLowerBound(x0, x1),
      getLowerBound(y0, y1),
      getUpperBound(x0, x1, this.width),
      getUpperBound(y0, y1, this.height),
    ];
    for (let y = box[1]; y < box[3]; y++) {
      for (let x = box[0]; x < box[2]; x++) {
        const projection = clamp(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1), 0, 1);
        if (Math.hypot(x - x0 - projection * dx, y - y0 - projection * dy) <= this.radius)
          this.mask[y * this.width + x] = !this.isErasing;
      }
    }
    this.drawMask(box);
  }

  drawMask([left, top, right, bottom] = [0, 0, this.width, this.height]) {
    const { mask, width } = this;
    const colours = new Uint32Array(this.imageData.data.buffer);
    const fillColour = this.isEditing ? FILL_COLOUR : 0; // A tint would obscure the damage under review.
    const edgePx = Math.min(Math.ceil(width / 400), 3);
    for (let y = top; y < bottom; y++) {
      for (let index = y * width + left; index < y * width + right; index++) {
        const isInterior =
          mask[index - edgePx] && mask[index + edgePx] && mask[index - edgePx * width] && mask[index + edgePx * width];
        colours[index] = mask[index] ? (isInterior ? fillColour : EDGE_COLOUR) : 0;
      }
    }
    this.canvas.getContext("2d").putImageData(this.imageData, 0, 0, left, top, right - left, bottom - top);
  }
}
