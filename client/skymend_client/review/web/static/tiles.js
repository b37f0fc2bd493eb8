// The Label view: label tiles one group at a time. Only tiles that are displayed and selected receive a label.

import { fetchJson, h, setChildren } from "/assets/served.js";
import {
  createButton,
  createEmptyState,
  createProgressCard,
  formatCount,
  formatLabel,
  promptObjectName,
  recordAction,
  refreshState,
  runAction,
  shell,
  showError,
  showStatus,
} from "./shell.js";

const GROUP_SIZES = [8, 24, 1];
const NEXT_SIZE_TITLES = { 8: "Larger groups", 24: "One at a time", 1: "Small groups" };
const GRID_CAPACITIES = [1, 4, 8, 12, 24];
/** One palette column per value of `damaged`, with the shortcut key of each row. */
const PALETTE_COLUMNS = [
  [null, "123456789"],
  [false, "qwertyuio"],
  [true, "asdfghjkl"],
];

const mainPanel = h("section", { class: "main-panel" });
const paletteCard = h("div", { class: "card" });
const statusCard = h("div", { class: "card" });
const magnifier = h("img", { class: "magnifier", alt: "", hidden: true });
const addedObjects = new Set();
const paletteObjects = new Set(); // Append-only, so that an object's shortcuts are stable until the page reloads.
const renderCache = {}; // The state that each panel was last rendered from.
let groupSize = GROUP_SIZES[0];
let currentGroup = []; // {id, name, picture, label, image}
let deselectedIndices = new Set();
let cursorIndex = 0;
let browseQuery = null; // {label, offset} while browsing labelled tiles.
let isPicking = false; // Whether the current group started with no tile selected.
let prefetchedGroup = [];
let searchLabel = null; // The damaged label that was assigned last.

const getIds = (group) => group.map((tile) => tile.id);

/** Resolves to the tiles that `endpoint` returns for `query`, each with its decoded `image`. */
async function fetchGroup(endpoint, query) {
  const { tiles } = await fetchJson(`/api/tiles/${endpoint}`, query);
  const images = tiles.map((tile) => h("img", { src: tile.picture, alt: tile.name, draggable: "false" }));
  await Promise.allSettled(images.map((image) => image.decode()));
  return tiles.map((tile, index) => ({ ...tile, image: images[index] }));
}

async function loadGroup(skippedIds = []) {
  const request = browseQuery
    ? fetchGroup("labelled", { ...browseQuery, size: 24 })
    : fetchGroup("next", { size: groupSize, skip: skippedIds });
  showGroup(await request);
}

/** Show the prefetched group, or load one if there is none. */
async function showNextGroup(skippedIds = []) {
  const group = browseQuery ? [] : await prefetchedGroup;
  return group.length ? showGroup(group, { skippedIds }) : loadGroup(skippedIds);
}

/** Show `group` and prefetch the next one. With `picking`, no tile is selected. An undo restores `deselected`. */
function showGroup(group, { skippedIds = [], picking = browseQuery, deselected, cursor = 0 } = {}) {
  const images = group.map((tile) => tile.image);
  const afterPaint = new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const fetchNextGroup = () => fetchGroup("next", { size: groupSize, skip: skippedIds, shown: getIds(group) });
  prefetchedGroup = browseQuery || !group.length ? [] : afterPaint.then(fetchNextGroup).catch(() => []);
  isPicking = Boolean(picking);
  currentGroup = group;
  cursorIndex = cursor;
  deselectedIndices = deselected ?? new Set(group.keys().filter((index) => picking || !images[index].naturalWidth));
  renderCache.mainPanel = null;
  magnifier.hidden ||= !group.length;
  if (!group.length) return renderEmptyState();
  const createCell = (image, index) =>
    h(
      "div",
      {
        class: "tile",
        role: "checkbox",
        title: image.alt,
        onclick: () => toggleTile(index),
        onpointermove: () => magnifyTile(index),
      },
      image,
    );
  const controls = browseQuery
    ? [
        createButton("Remove label", ["Delete", "Backspace"], () => assignLabel(null)),
        createButton("Older", ["x"], showOlderTiles),
        createButton("Back", ["Escape"], () => browseLabel(null)),
      ]
    : [
        createButton(NEXT_SIZE_TITLES[groupSize], ["v"], cycleGroupSize),
        createButton("Invert", ["b"], invertSelection),
        createButton("Skip", ["x"], skipGroup),
      ];
  const capacity = GRID_CAPACITIES.find((cellCount) => cellCount >= group.length);
  setChildren(
    mainPanel,
    h(
      "div",
      { class: "card" },
      h(
        "div",
        { class: "heading" },
        h("div", {}, h("h2", {}, getGroupTitle()), h("span", { class: "muted hint" })),
        h("div", { class: "row" }, createButton("Zoom", ["f"], toggleMagnifier), controls),
      ),
      h("div", { class: `grid of-${capacity}${picking ? " picking" : ""}` }, images.map(createCell)),
    ),
  );
  renderSelection();
}

function getGroupTitle() {
  if (browseQuery) return `Labelled ${formatLabel(browseQuery.label)}`;
  if (isPicking) return `Most like ${formatLabel(searchLabel)}`;
  return currentGroup.length > 1 ? "What do these show?" : "What does this show?";
}

function renderEmptyState() {
  const { reading, failure } = shell.state.tiles;
  const cacheKey = browseQuery ? "browsing" : failure ? "failed" : (reading ?? "done");
  if (cacheKey === renderCache.mainPanel) return;
  renderCache.mainPanel = cacheKey;
  if (browseQuery) {
    const backButton = createButton("Back", ["Escape"], () => browseLabel(null));
    setChildren(
      mainPanel,
      createEmptyState(
        "Nothing more here",
        `No more of this footage is labelled ${formatLabel(browseQuery.label)}.`,
        backButton,
      ),
    );
  } else if (failure) {
    setChildren(mainPanel, createEmptyState("The images cannot be grouped", failure));
  } else if (reading) {
    setChildren(mainPanel, createProgressCard(reading, "The first group shows as soon as a few tiles are ready."));
  } else {
    setChildren(
      mainPanel,
      createEmptyState(
        "Every tile is labelled",
        "Learn a model from them, or look through a label with its count on the right.",
      ),
    );
  }
}

function magnifyTile(index) {
  if (!magnifier.hidden && magnifier.src !== currentGroup[index].picture) magnifier.src = currentGroup[index].picture;
}

function toggleMagnifier() {
  magnifier.hidden = !magnifier.hidden;
  renderSelection();
}

function renderSelection() {
  const tileCount = currentGroup.length;
  magnifyTile(cursorIndex);
  mainPanel.querySelectorAll(".tile").forEach((cell, index) => {
    cell.setAttribute("aria-checked", !deselectedIndices.has(index));
    cell.classList.toggle("cursor", index === cursorIndex && tileCount > 1);
  });
  const hint = browseQuery
    ? "Pick any that are wrong."
    : isPicking
      ? "Pick those that show it."
      : "Leave out any that differ.";
  mainPanel.querySelector(".hint").textContent =
    tileCount > 1 ? `${tileCount - deselectedIndices.size} of ${tileCount} selected. ${hint}` : currentGroup[0].name;
}

function toggleTile(index) {
  cursorIndex = index;
  if (!deselectedIndices.delete(index)) deselectedIndices.add(index);
  renderSelection();
}

function invertSelection() {
  deselectedIndices = new Set(currentGroup.keys().filter((index) => !deselectedIndices.has(index)));
  renderSelection();
}

const skipGroup = () => showNextGroup(getIds(currentGroup));

async function findSimilarTiles() {
  browseQuery = null;
  const group = await fetchGroup("next", { size: 12, like: searchLabel, skip: isPicking ? getIds(currentGroup) : [] });
  return group.length ? showGroup(group, { picking: true }) : showStatus("No more tiles to look through");
}

function cycleGroupSize() {
  groupSize = GROUP_SIZES[(GROUP_SIZES.indexOf(groupSize) + 1) % GROUP_SIZES.length];
  return loadGroup();
}

/** Browse the tiles that have `label`, or return to the suggested groups if it is null. */
function browseLabel(label) {
  browseQuery = label && { label, offset: 0 };
  return loadGroup();
}

function showOlderTiles() {
  browseQuery.offset += currentGroup.length;
  return loadGroup();
}

/** Assign `newLabel` to the selected tiles, or remove their label if it is null. */
async function assignLabel(newLabel) {
  const group = currentGroup;
  const selection = { deselected: new Set(deselectedIndices), cursor: cursorIndex, picking: isPicking };
  const changes = group
    .filter((_, index) => !deselectedIndices.has(index))
    .map(({ id, label }) => ({ id, was: label, now: newLabel }));
  if (!changes.length) return showStatus("Select a tile first");
  const { made: appliedChanges } = await fetchJson("/api/tiles/label", { changes });
  const conflictCount = changes.length - appliedChanges.length;
  const conflictMessage = conflictCount ? `; ${conflictCount} kept the label from another tab` : "";
  const previousBrowseQuery = browseQuery && { ...browseQuery };
  if (newLabel?.damaged) searchLabel = newLabel;
  const message = `${formatCount(appliedChanges.length, "tile")} ${newLabel ? `as ${formatLabel(newLabel)}` : "unlabelled"}${conflictMessage}`;
  recordAction(message, async () => {
    const inverseChanges = appliedChanges.map(({ id, was, now }) => ({ id, was: now, now: was }));
    const response = await fetchJson("/api/tiles/label", { changes: inverseChanges });
    showStatus(`Undone: ${formatCount(response.made.length, "label")}`);
    browseQuery = previousBrowseQuery;
    await shell.showView("tiles");
    showGroup(group, selection);
    await refreshState();
  });
  // Deselected tiles are errors of the grouping, and so the most informative samples to label next.
  const remainingTiles = browseQuery || conflictCount ? [] : group.filter((_, index) => deselectedIndices.has(index));
  await (remainingTiles.length ? showGroup(remainingTiles) : conflictCount ? loadGroup() : showNextGroup());
  requestAnimationFrame(() => refreshState().catch(showError));
}

async function addObject() {
  const name = await promptObjectName("Name a new object", []);
  if (name) addedObjects.add((await fetchJson("/api/objects", { name })).name);
  renderSidebar();
}

function createPaletteCell(label, key, counts) {
  const count = counts.find((entry) => entry.object === label.object && entry.damaged === label.damaged)?.count ?? 0;
  if (label.object === "other" && label.damaged != null && !count) return h("td");
  const assignButton = createButton(key ? "" : "+", key ? [key] : [], () => assignLabel(label), {
    "aria-label": formatLabel(label),
  });
  const browseButton = h(
    "button",
    {
      class: "label-count",
      title: `Look through ${formatLabel(label)}`,
      disabled: !count,
      onclick: () => runAction(() => browseLabel(label)),
    },
    count,
  );
  return h("td", {}, assignButton, browseButton);
}

function renderPalette() {
  const { objects, counts } = shell.state;
  [...objects, ...addedObjects].forEach((name) => paletteObjects.add(name));
  const cacheKey = JSON.stringify([[...paletteObjects], counts]);
  if (cacheKey === renderCache.palette) return;
  renderCache.palette = cacheKey;
  const rows = [...paletteObjects].map((object, rowIndex) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, object),
      PALETTE_COLUMNS.map(([damaged, keys]) => createPaletteCell({ object, damaged }, keys[rowIndex], counts)),
    ),
  );
  const headerRow = h(
    "tr",
    {},
    ["Label as", "Object only", "Intact", "Damaged"].map((title) => h("th", {}, title)),
  );
  setChildren(
    paletteCard,
    h("table", { class: "palette" }, headerRow, rows),
    h("p", { class: "row" }, createButton("New object", ["n"], addObject)),
  );
}

function renderStatus() {
  const { counts, learning, tiles } = shell.state;
  const damagedLabels = counts.filter((entry) => entry.damaged).map(({ object }) => ({ object, damaged: true }));
  if (!damagedLabels.some((label) => label.object === searchLabel?.object)) searchLabel = damagedLabels[0];
  const cacheKey = JSON.stringify([tiles, learning.missing, learning.advice, searchLabel]);
  if (cacheKey === renderCache.status) return;
  renderCache.status = cacheKey;
  const readiness = learning.missing ?? (!learning.advice.length && "There are enough labels to learn from.");
  setChildren(
    statusCard,
    h("h3", {}, `${tiles.labelled.toLocaleString("en")} of ${formatCount(tiles.read, "tile")} labelled`),
    h("progress", { value: tiles.labelled, max: tiles.read || 1 }),
    tiles.reading && h("p", { class: "muted" }, `${tiles.reading}…`),
    tiles.tile_m && h("p", { class: "muted" }, `A tile spans ${tiles.tile_m} m of ground.`),
    tiles.notes.map((warning) => h("p", { class: "notice" }, warning)),
    [readiness, ...learning.advice].map((text) => text && h("p", {}, text)),
    h(
      "p",
      { class: "row" },
      !learning.missing &&
        createButton(learning.title, ["m"], () => shell.learnModel(), {
          class: learning.advice.length ? null : "primary",
        }),
      searchLabel && createButton(`Find more ${formatLabel(searchLabel)}`, ["/"], findSimilarTiles),
    ),
  );
}

function renderSidebar() {
  renderPalette();
  renderStatus();
}

export const tilesView = {
  title: "Label",
  element: h("div", { class: "split" }, mainPanel, h("aside", {}, paletteCard, magnifier, statusCard)),
  shortcuts: [
    ["1 2 3 …", "Label the selected tiles with an object"],
    ["Q W E …", "The same, and intact"],
    ["A S D …", "The same, and damaged"],
    ["← ↑ ↓ →", "Move among the tiles"],
    ["Space", "Leave a tile out, or take it back"],
    ["B", "Invert the selection"],
    ["F", "Enlarge the tile under the cursor or the pointer"],
    ["X", "Skip this group"],
    ["V", "Groups of up to 8, up to 24, or one at a time"],
    ["/", "Find more like the damage that you labelled last"],
    ["N", "Name a new object"],
  ],
  async open() {
    renderSidebar();
    if (!currentGroup.length) await loadGroup();
  },
  update() {
    renderSidebar();
    if (currentGroup.length || browseQuery) return;
    if (shell.state.tiles.read > shell.state.tiles.labelled) runAction(loadGroup);
    else renderEmptyState();
  },
  handleKey({ key }) {
    if (!currentGroup.length) return false;
    const columnCount = getComputedStyle(mainPanel.querySelector(".grid")).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
    if (key === " ") toggleTile(cursorIndex);
    else if (step && currentGroup[cursorIndex + step]) cursorIndex += step;
    renderSelection();
    return key === " " || step;
  },
};
