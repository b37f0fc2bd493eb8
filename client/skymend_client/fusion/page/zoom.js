// The lossless zoom: the original photo of a selected point, magnified without interpolation.
const MAX_OBSERVATIONS = 30;
const zoom = { observations: [], scale: 1, centre: [0, 0] };
const zoomBox = byId("zoom");
const [originalImage, marker] = zoomBox.children;

// `onMove(x, y, event, pointerCount)` gets the movement of the pointers' midpoint, and `onPinch(factor)` their spread.
function addDragHandler(element, onMove, onPinch) {
  const pointers = new Map();
  const getSpread = () => {
    const [first, second] = pointers.values();
    return Math.max(1, Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY));
  };
  element.onpointerdown = (event) => {
    pointers.set(event.pointerId, event);
    element.setPointerCapture(event.pointerId);
  };
  element.onpointerup = element.onpointercancel = (event) => pointers.delete(event.pointerId);
  element.onpointermove = (event) => {
    const previous = pointers.get(event.pointerId);
    if (!previous) return;
    const count = pointers.size;
    const previousSpread = count > 1 && getSpread();
    pointers.set(event.pointerId, event);
    if (previousSpread) onPinch(getSpread() / previousSpread);
    onMove((event.clientX - previous.clientX) / count, (event.clientY - previous.clientY) / count, event, count);
  };
}

function updateZoomLayout() {
  const { photo, pixel } = zoom.observations[byId("photo").selectedIndex];
  const halfSize = [zoomBox.clientWidth / 2, zoomBox.clientHeight / 2];
  const [left, top] = halfSize.map((side, axis) => Math.round(side - zoom.centre[axis] * zoom.scale));
  [originalImage.width, originalImage.height] = photo.size;
  originalImage.style.transform = `translate(${left}px, ${top}px) scale(${zoom.scale})`;
  originalImage.style.imageRendering = zoom.scale >= 1 ? "pixelated" : "auto";
  marker.style.left = `${left + pixel[0] * zoom.scale}px`;
  marker.style.top = `${top + pixel[1] * zoom.scale}px`;
  byId("scale").textContent = `${Math.round(100 * zoom.scale)}%`;
}

function showPhoto() {
  const { photo, pixel } = zoom.observations[byId("photo").selectedIndex];
  originalImage.src = byId("file").href = photo.url;
  zoomBox.dataset.pixel = pixel.map((value) => value.toFixed(1));
  zoom.centre = [...pixel];
  updateZoomLayout();
}

function scaleZoom(factor) {
  zoom.scale = clamp(zoom.scale * factor, 1 / 16, 32);
  updateZoomLayout();
}

function formatObservation({ photo, metresPerPixel, isOccluded }) {
  const resolution = scene.crs && `${(100 * metresPerPixel).toFixed(1)} cm per pixel`;
  return [photo.name, resolution, isOccluded && "may be hidden"].filter(Boolean).join(", ");
}

function zoomToPoint(point) {
  zoom.observations = findObservations(point).slice(0, MAX_OBSERVATIONS);
  const isObserved = zoom.observations.length > 0;
  const [east, north] = scene.origin.map((start, axis) => (start + point[axis]).toFixed(1));
  const height = cellStates[getCellIndex(point)] === MEASURED ? point[2].toFixed(1) : "unknown";
  const coordinates = `East ${east}, north ${north}, height ${height} (${scene.crs ?? "no scale"}).`;
  byId("position").textContent = isObserved ? coordinates : `${coordinates} No photo shows this point.`;
  zoomBox.hidden = byId("choices").hidden = !isObserved;
  byId("photo").replaceChildren(...zoom.observations.map((observation) => new Option(formatObservation(observation))));
  if (isObserved) showPhoto();
}

byId("photo").onchange = showPhoto;
byId("zoom-in").onclick = () => scaleZoom(2);
byId("zoom-out").onclick = () => scaleZoom(0.5);
originalImage.onerror = () => {
  const url = originalImage.getAttribute("src");
  byId("position").textContent = `${url} is missing. Keep the photos where they were, relative to this page.`;
};
zoomBox.onwheel = (event) => {
  event.preventDefault();
  scaleZoom(event.deltaY < 0 ? 2 : 0.5);
};
function panZoom(x, y) {
  zoom.centre = [zoom.centre[0] - x / zoom.scale, zoom.centre[1] - y / zoom.scale];
  updateZoomLayout();
}
addDragHandler(zoomBox, panZoom, scaleZoom);
