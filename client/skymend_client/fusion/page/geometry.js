// The height field and the cameras. Coordinates are metres east and north of the map's origin, and altitude.
const scene = JSON.parse(document.getElementById("scene").textContent);
const { grid, film: registeredVideo } = scene;
const { v3, m4 } = twgl;
const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const extent = [grid.columns * grid.cell, grid.rows * grid.cell];

function decodeBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

// A cell's state is 0 for no data, 1 for an interpolated height and 2 for a measured one.
const MEASURED = 2;
const cellStates = decodeBase64(scene.known);
const heights = Float32Array.from(
  new Uint16Array(decodeBase64(scene.heights).buffer),
  (level) => grid.low + (level / 65535) * (grid.high - grid.low),
);

// Returns -1 outside the grid.
function getCellIndex([east, north]) {
  const column = Math.floor((east - grid.west) / grid.cell);
  const row = Math.floor((grid.north - north) / grid.cell);
  return column >= 0 && column < grid.columns && row >= 0 && row < grid.rows ? row * grid.columns + column : -1;
}

// Returns the first intersection of a unit ray with the surface, lowered by `tolerance`, or null.
function castRay(origin, direction, minDistance = 0, tolerance = 0) {
  const centre = [grid.west + extent[0] / 2, grid.north - extent[1] / 2, grid.low];
  const maxDistance = v3.distance(origin, centre) + Math.hypot(...extent, grid.high - grid.low);
  for (let distance = minDistance; distance < maxDistance; distance += grid.cell / 3) {
    const point = origin.map((start, axis) => start + distance * direction[axis]);
    if (point[2] > grid.high && direction[2] > 0) break;
    const index = getCellIndex(point);
    if (cellStates[index] && point[2] <= heights[index] - tolerance) return point;
  }
  return null;
}

// Returns the pixel of `point` under Brown's distortion model, or null outside the image.
function projectPoint(camera, point) {
  const [right, down, depth] = camera.axes.map((axis) => v3.dot(axis, v3.subtract(point, camera.position)));
  const x = right / depth;
  const y = down / depth;
  const r2 = x * x + y * y;
  if (depth <= 0 || r2 > (Math.hypot(...camera.size) / camera.focal) ** 2 / 2) return null;
  const [k1, k2, p1, p2, k3] = camera.bend;
  const radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * (p1 * y + p2 * x);
  const distorted = [x * radial + p2 * r2, y * radial + p1 * r2];
  const pixel = distorted.map((value, axis) => value * camera.focal + camera.centre[axis]);
  return pixel.every((value, axis) => value > 0 && value < camera.size[axis]) ? pixel : null;
}

function computeNormal([east, north]) {
  const step = 2 * grid.cell;
  const getDifference = (x, y) =>
    heights[getCellIndex([east + x, north + y])] - heights[getCellIndex([east - x, north - y])] || 0;
  return v3.normalize([-getDifference(step, 0), -getDifference(0, step), 2 * step]);
}

// Returns the photos that contain `point`, by increasing sample distance on its surface. Occluded ones come last.
function findObservations(point) {
  const normal = computeNormal(point);
  const observations = [];
  for (const photo of scene.photos) {
    const pixel = projectPoint(photo, point);
    if (!pixel) continue;
    const toCamera = v3.subtract(photo.position, point);
    const direction = v3.normalize(toCamera);
    const incidenceCosine = Math.max(v3.dot(direction, normal), 0.02);
    const metresPerPixel = v3.length(toCamera) / photo.focal / Math.sqrt(incidenceCosine);
    const isOccluded = castRay(point, direction, 4 * grid.cell, 2 * grid.cell) !== null;
    observations.push({ photo, pixel, metresPerPixel, isOccluded });
  }
  return observations.sort((a, b) => a.isOccluded - b.isOccluded || a.metresPerPixel - b.metresPerPixel);
}
