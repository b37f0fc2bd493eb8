// Renders the surface with the orthophoto, the defects, and a video frame by projective texture mapping.
const VERTEX_SHADER = `#version 300 es
in vec3 position;
in float measured;
uniform mat4 viewProjection;
out vec3 worldPosition;
out float measuredWeight;
void main() { worldPosition = position; measuredWeight = measured; gl_Position = viewProjection * vec4(position, 1); }`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec3 worldPosition;
in float measuredWeight;
uniform sampler2D orthophoto, defectOverlay, videoFrame;
uniform highp sampler2D heightField;
uniform vec2 corner, extent, normalizedFocal;
uniform vec3 cameraPosition;
uniform mat3 cameraAxes;
uniform float maxHeight, occlusionTolerance;
uniform bool isProjecting;
out vec4 colour;

vec2 toMapUv(vec3 point) { return vec2(point.x - corner.x, corner.y - point.y) / extent; }

bool isVisibleFromCamera() {
  float fraction = clamp((maxHeight - worldPosition.z) / (cameraPosition.z - worldPosition.z), 0., 1.);
  vec3 segment = (cameraPosition - worldPosition) * fraction;
  for (int step = 1; step <= 16; step++) {
    vec3 point = worldPosition + segment * float(step) / 16.;
    if (textureLod(heightField, toMapUv(point), 0.).r > point.z + occlusionTolerance) return false;
  }
  return true;
}

void main() {
  vec3 rgb = texture(orthophoto, toMapUv(worldPosition)).rgb;
  rgb = mix(mix(rgb, vec3(dot(rgb, vec3(.3, .4, .3))), .65), rgb, measuredWeight);
  vec3 normal = normalize(cross(dFdx(worldPosition), dFdy(worldPosition)));
  normal *= sign(normal.z);
  rgb *= mix(.7, 1., normal.z);
  if (isProjecting) {
    vec3 cameraPoint = (worldPosition - cameraPosition) * cameraAxes;
    vec2 uv = cameraPoint.xy / cameraPoint.z * normalizedFocal;
    float offset = max(abs(uv.x), abs(uv.y));
    bool isFacing = dot(normal, cameraPosition - worldPosition) > 0.;
    bool isInFrame = cameraPoint.z > 0. && offset < .5 && isFacing && isVisibleFromCamera();
    if (isInFrame) rgb = offset > .496 ? vec3(1, .82, .12) : textureLod(videoFrame, uv + .5, 0.).rgb;
    else rgb *= .7;
  }
  vec4 overlay = texture(defectOverlay, toMapUv(worldPosition));
  colour = vec4(rgb * (1. - overlay.a) + overlay.rgb, 1);
}`;

function buildSurfaceMesh() {
  const position = new Float32Array(3 * heights.length);
  const indices = [];
  heights.forEach((height, index) => {
    const row = Math.floor(index / grid.columns);
    const column = index % grid.columns;
    position.set([grid.west + (column + 0.5) * grid.cell, grid.north - (row + 0.5) * grid.cell, height], 3 * index);
    const right = index + 1;
    const below = index + grid.columns;
    const hasData = cellStates[index] && cellStates[right] && cellStates[below] && cellStates[below + 1];
    if (column + 1 < grid.columns && hasData) indices.push(index, below, below + 1, index, below + 1, right);
  });
  const measured = { numComponents: 1, data: Float32Array.from(cellStates, (state) => (state === MEASURED ? 1 : 0)) };
  return { position, measured, indices: new Uint32Array(indices) };
}

function drawDefectOverlay() {
  const canvas = document.createElement("canvas");
  const scale = (scene.defects.length ? 4096 : 1) / Math.max(...extent);
  [canvas.width, canvas.height] = extent.map((side) => Math.ceil(side * scale));
  const context = canvas.getContext("2d");
  context.setTransform(scale, 0, 0, -scale, -grid.west * scale, grid.north * scale);
  context.lineWidth = 5 / scale;
  context.lineJoin = "round";
  for (const defect of scene.defects) {
    const path = new Path2D(defect.rings.map((ring) => `M${ring.join("L")}Z`).join(""));
    const colour = getComputedStyle(document.body).getPropertyValue(`--grade-${defect.grade}`);
    context.fillStyle = context.strokeStyle = colour;
    context.globalAlpha = 0.25;
    context.fill(path, "evenodd");
    context.globalAlpha = 1;
    context.stroke(path);
  }
  return canvas;
}

// Returns a function that renders with a view-projection matrix, and projects `video` from `camera` if one is given.
function createRenderer(gl, orthophoto) {
  const program = twgl.createProgramInfo(gl, [VERTEX_SHADER, FRAGMENT_SHADER]);
  const mesh = twgl.createBufferInfoFromArrays(gl, buildSurfaceMesh());
  const wrap = gl.CLAMP_TO_EDGE;
  const textures = twgl.createTextures(gl, {
    orthophoto: { src: orthophoto, wrap, min: gl.LINEAR_MIPMAP_LINEAR },
    defectOverlay: { src: drawDefectOverlay(), wrap, min: gl.LINEAR_MIPMAP_LINEAR, premultiplyAlpha: true },
    videoFrame: { src: [0, 0, 0, 255], wrap, minMag: gl.LINEAR },
    heightField: { src: heights, width: grid.columns, height: grid.rows, internalFormat: gl.R32F, wrap, minMag: gl.NEAREST },
  });
  const corner = [grid.west, grid.north];
  const constantUniforms = { ...textures, corner, extent, maxHeight: grid.high, occlusionTolerance: 4 * grid.cell };
  gl.useProgram(program.program);
  gl.enable(gl.DEPTH_TEST);
  twgl.setBuffersAndAttributes(gl, program, mesh);
  return (viewProjection, video, camera) => {
    twgl.resizeCanvasToDisplaySize(gl.canvas, devicePixelRatio);
    gl.viewport(0, 0, gl.canvas.width, gl.canvas.height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    if (camera) {
      twgl.setTextureFromElement(gl, textures.videoFrame, video, { auto: false, minMag: gl.LINEAR });
      const normalizedFocal = camera.size.map((side) => camera.focal / side);
      twgl.setUniforms(program, { cameraPosition: camera.position, cameraAxes: camera.axes.flat(), normalizedFocal });
    }
    twgl.setUniforms(program, { ...constantUniforms, viewProjection, isProjecting: Boolean(camera) });
    twgl.drawBufferInfo(gl, mesh);
  };
}
