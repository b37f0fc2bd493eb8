// The orbit camera, the pins, the defect table and the video controls.
const MAX_PINS = 300;
const FIELD_OF_VIEW_RAD = 0.7;
const canvas = byId("model");
const video = document.createElement("video");
const orbit = {};
const pins = [];
let renderScene = null;
let isRedrawPending = false;

function resetOrbit() {
  const centre = [grid.west + extent[0] / 2, grid.north - extent[1] / 2];
  const target = [...centre, heights[getCellIndex(centre)]];
  Object.assign(orbit, { target, azimuth: 0, elevation: 0.85, distance: 1.3 * Math.max(...extent) });
  requestRedraw();
}

function getEyePosition() {
  const { azimuth, elevation } = orbit;
  const toEye = [Math.sin(azimuth) * Math.cos(elevation), -Math.cos(azimuth) * Math.cos(elevation), Math.sin(elevation)];
  return orbit.target.map((value, axis) => value + toEye[axis] * orbit.distance);
}

function getViewProjection() {
  const aspect = canvas.clientWidth / canvas.clientHeight;
  const far = orbit.distance + 3 * Math.max(...extent);
  const projection = m4.perspective(FIELD_OF_VIEW_RAD, aspect, orbit.distance / 50, far);
  return m4.multiply(projection, m4.inverse(m4.lookAt(getEyePosition(), orbit.target, [0, 0, 1])));
}

function requestRedraw() {
  if (isRedrawPending || !renderScene) return;
  isRedrawPending = true;
  requestAnimationFrame(() => {
    isRedrawPending = false;
    const matrix = getViewProjection();
    const isProjecting = registeredVideo && byId("project").firstChild.checked && video.readyState >= 2;
    const frameIndex =
      isProjecting && Math.min(Math.floor(video.currentTime * registeredVideo.rate), registeredVideo.views.length - 1);
    renderScene(matrix, video, isProjecting && registeredVideo.views[frameIndex]);
    for (const { element, point } of pins) {
      const [x, y, depth] = point ? m4.transformPoint(matrix, point) : [0, 0, 2];
      element.hidden = Math.max(Math.abs(x), Math.abs(y), Math.abs(depth)) > 1;
      Object.assign(element.style, { left: `${50 + 50 * x}%`, top: `${50 - 50 * y}%` });
    }
    if (isProjecting) byId("time").value = frameIndex;
    canvas.dataset.drawn = isProjecting ? `frame ${frameIndex}` : "model";
    if (!video.paused) requestRedraw();
  });
}

function selectPoint(point) {
  pins[0].point = point;
  zoomToPoint(point);
  requestRedraw();
}

// `x` and `y` are fractions of the canvas, from its top left.
function pickPoint(x, y) {
  const farPoint = m4.transformPoint(m4.inverse(getViewProjection()), [2 * x - 1, 1 - 2 * y, 0.9]);
  const point = castRay(getEyePosition(), v3.normalize(v3.subtract(farPoint, getEyePosition())));
  if (point) selectPoint(point);
}

function moveOrbit(x, y, isPanning) {
  if (isPanning) {
    const metresPerPixel = (orbit.distance * FIELD_OF_VIEW_RAD) / canvas.clientHeight;
    const sin = Math.sin(orbit.azimuth);
    const cos = Math.cos(orbit.azimuth);
    orbit.target[0] -= (x * cos + y * sin) * metresPerPixel;
    orbit.target[1] -= (x * sin - y * cos) * metresPerPixel;
  } else {
    orbit.azimuth -= x / 200;
    orbit.elevation = clamp(orbit.elevation + y / 200, 0.08, 1.56);
  }
  requestRedraw();
}

function scaleOrbitDistance(factor) {
  orbit.distance = clamp(orbit.distance * factor, 15 * grid.cell, 6 * Math.max(...extent));
  requestRedraw();
}

function addCanvasHandlers() {
  let dragDistance = 0;
  const dragOrbit = (x, y, event, pointerCount) => {
    dragDistance += Math.hypot(x, y);
    moveOrbit(x, y, pointerCount > 1 || event.buttons > 1 || event.shiftKey);
  };
  addDragHandler(canvas, dragOrbit, (factor) => scaleOrbitDistance(1 / factor));
  canvas.addEventListener("pointerdown", () => (dragDistance = 0));
  canvas.onclick = (event) =>
    dragDistance < 5 && pickPoint(event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    scaleOrbitDistance(event.deltaY < 0 ? 0.85 : 1 / 0.85);
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [20, 0], ArrowRight: [-20, 0], ArrowUp: [0, 20], ArrowDown: [0, -20] }[event.key];
    if (step) moveOrbit(...step, event.shiftKey);
    else if ("+=-".includes(event.key)) scaleOrbitDistance(event.key === "-" ? 1.25 : 0.8);
    else if (event.key === "Enter") pickPoint(0.5, 0.5);
  };
  new ResizeObserver(requestRedraw).observe(canvas);
  byId("reset").onclick = resetOrbit;
  byId("closer").onclick = () => scaleOrbitDistance(0.7);
  byId("farther").onclick = () => scaleOrbitDistance(1 / 0.7);
}

function listDefects() {
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  pins.push({ element: createElement("i", { hidden: true }), point: null });
  byId("defects").hidden = !scene.defects.length;
  const table = byId("defects").querySelector("tbody");
  for (const { id, type, severity, grade, area, spot: position } of scene.defects) {
    const point = [...position, heights[getCellIndex(position)] ?? grid.low];
    const onclick = () => {
      Object.assign(orbit, { target: [...point], distance: Math.min(orbit.distance, 25 + 4 * Math.sqrt(area ?? 0)) });
      selectPoint(point);
    };
    const badge = { className: `grade grade-${grade}`, textContent: grade };
    if (pins.length <= MAX_PINS) pins.push({ element: createElement("button", { ...badge, title: id, onclick }), point });
    const row = table.insertRow();
    for (const cell of [createElement("button", { textContent: id, onclick }), type, severity, createElement("span", badge)]) {
      row.insertCell().append(cell);
    }
    Object.assign(row.insertCell(), { className: "number", textContent: area?.toFixed(1) ?? "–" });
  }
  byId("pins").append(...pins.map((pin) => pin.element));
}

function loadVideo() {
  for (const id of ["play", "time", "project"]) byId(id).hidden = false;
  // A page opened from disk is not allowed to read the pixels of a video file, so the video is embedded.
  video.src = URL.createObjectURL(new Blob([decodeBase64(registeredVideo.mp4)], { type: "video/mp4" }));
  video.muted = video.playsInline = true;
  video.preload = "auto";
  video.onloadeddata = video.onseeked = byId("project").onchange = requestRedraw;
  video.onplay = video.onpause = () => {
    byId("play").textContent = video.paused ? "Play" : "Pause";
    requestRedraw();
  };
  video.onerror = () => Object.assign(byId("error"), { hidden: false, textContent: "This browser cannot play H.264 video." });
  byId("play").onclick = () => (video.paused ? video.play() : video.pause());
  byId("time").max = registeredVideo.views.length - 1;
  byId("time").oninput = (event) => (video.currentTime = (Number(event.target.value) + 0.5) / registeredVideo.rate);
}

// A script error must not leave a blank canvas without a message.
addEventListener("error", ({ message }) => {
  Object.assign(byId("error"), { hidden: false, textContent: `The view failed: ${message}` });
});
addCanvasHandlers();
listDefects();
resetOrbit();
if (registeredVideo) loadVideo();
const orthophotoImage = Object.assign(new Image(), { src: scene.texture });
orthophotoImage.onload = () => {
  const gl = canvas.getContext("webgl2");
  byId("error").hidden &&= Boolean(gl);
  renderScene = gl && createRenderer(gl, orthophotoImage);
  requestRedraw();
};
