// The lists, their filters, and the detail card. Rows are rendered and escaped in Python; this script only selects them.
const INITIAL_ROW_COUNT = 20;
const MAX_PRINTED_ROWS = 2000;
const detail = document.getElementById("detail");
const filters = [...document.querySelectorAll("#controls select")];
const compareText = new Intl.Collator("en", { numeric: true }).compare;
const formatCount = (count) => count.toLocaleString("en");
let selectedItem = null;

function readList(id) {
  const { columns, paths, bounds } = data.lists[id];
  const section = document.getElementById(`${id}-section`);
  const table = document.getElementById(id);
  const list = { id, section, table, columns, rowCount: INITIAL_ROW_COUNT, sortOrder: null, filterName: "" };
  const parsedRows = table ? [...table.tBodies[0].rows] : [];
  const rowTexts = section.querySelector("noscript")?.textContent.split("<tr><td").slice(1) ?? [];
  list.items = paths.map((path, index) => {
    const rowText = rowTexts[index - parsedRows.length];
    return { list, index, path, bounds: bounds[index], tone: columns.tone[index], label: columns.label[index], row: parsedRows[index], rowText };
  });
  list.filteredItems = list.items;
  return list;
}

function getRow(item) {
  item.row ??= Object.assign(document.createElement("template"), { innerHTML: `<tr><td${item.rowText.split("</tr>")[0]}` }).content.firstChild;
  item.row.tabIndex = 0;
  item.row.onclick = (event) => event.target.closest("a") || selectItem(item, true);
  item.row.onkeydown = (event) => event.key === "Enter" && event.target === item.row && selectItem(item, true);
  return item.row;
}

function selectItem(item, shouldZoom) {
  selectedItem?.row.classList.remove("selected");
  selectedItem = item;
  detail.hidden = !item;
  map.highlightItem(item, shouldZoom);
  if (!item) return;
  getRow(item).classList.add("selected");
  const heading = createElement("h2", {});
  const photos = createElement("div", { class: "photos" });
  const values = createElement("dl", {});
  for (const [index, cell] of [...item.row.cells].entries()) {
    const content = cell.cloneNode(true).childNodes;
    if (cell.matches(".name")) heading.append(...content);
    else if (cell.matches(".photos")) photos.append(...content);
    else if (cell.textContent.trim() && !cell.matches(".rank")) {
      values.append(createElement("dt", {}, item.list.table.tHead.rows[0].cells[index].lastChild.textContent), createElement("dd", {}, ...content));
    }
  }
  const position = item.row.querySelector(".position a")?.textContent.replace(" ", "");
  if (position) {
    const [latitude, longitude] = position.split(",");
    const openStreetMap = createElement("a", { href: `https://www.openstreetmap.org/?mlat=${latitude}&mlon=${longitude}&zoom=19` }, "OpenStreetMap");
    values.append(createElement("dt", {}, "Open in"), createElement("dd", {}, createElement("a", { href: `geo:${position}?q=${position}` }, "the phone's map app"), ", ", openStreetMap));
  }
  detail.replaceChildren(heading, photos, values);
  if (shouldZoom) document.getElementById("map").scrollIntoView({ block: "nearest" });
}

function drawRows(list, count = list.rowCount) {
  const { table, section, filteredItems, items, columns } = list;
  if (!table) return;
  const rows = filteredItems.slice(0, count).map(getRow);
  table.tBodies[0].replaceChildren(...rows);
  section.querySelector(".more button").hidden = rows.length === filteredItems.length;
  const sentences = [];
  if (list.sortOrder) sentences.push(`Now sorted by ${list.sortOrder.title.toLowerCase()}.`);
  if (list.filterName) {
    const costs = filteredItems.map(({ index }) => columns.cost?.[index] ?? null).filter((cost) => cost !== null);
    const total = costs.reduce((sum, cost) => sum + cost, 0).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
    const costText = costs.length ? `, and the ${formatCount(costs.length)} with a price cost ${total}` : "";
    sentences.push(`${formatCount(filteredItems.length)} of ${formatCount(items.length)} pass the filter${costText}.`);
  }
  if (rows.length < filteredItems.length) sentences.push(`The first ${formatCount(rows.length)} of ${formatCount(filteredItems.length)} are shown.`);
  section.querySelector(".count").textContent = sentences.join(" ");
}

function describeFilters(selects) {
  const parts = selects.map((select) => `${select.getAttribute("aria-label")} ${select.value}`);
  return parts.length ? `(filter: ${parts.join(", ")})` : "";
}

function updateLists() {
  for (const list of lists) {
    const { columns, sortOrder } = list;
    const activeFilters = filters.filter((select) => select.value && select.dataset.key in columns);
    const conditions = activeFilters.map((select) => [columns[select.dataset.key], select.value]);
    list.filteredItems = list.items.filter(({ index }) => conditions.every(([values, value]) => values[index] === value));
    list.filterName = describeFilters(activeFilters);
    list.section.querySelector(".filter-name").textContent = list.filterName;
    if (sortOrder) {
      const getValue = ({ index }) => (sortOrder.key === "index" ? index : columns[sortOrder.key][index]);
      const compareValues = (a, b) => (a === null) - (b === null) || sortOrder.sign * (typeof a === "string" ? compareText(a, b) : a - b);
      list.filteredItems.sort((a, b) => compareValues(getValue(a), getValue(b)));
    }
    drawRows(list);
  }
  map.showItems();
  if (!selectedItem?.list.filteredItems.includes(selectedItem)) selectItem(lists[0].filteredItems[0] ?? null, false);
}

function addListHandlers(list) {
  const headers = [...list.table.querySelectorAll("th[data-key]")];
  for (const header of headers) {
    const { key } = header.dataset;
    const title = header.textContent;
    const button = createElement("button", { type: "button", class: "screen-only" }, title);
    button.onclick = () => {
      const sign = list.sortOrder?.key === key ? -list.sortOrder.sign : header.matches(".n, .descending") ? -1 : 1;
      list.sortOrder = key === "index" ? null : { key, sign, title };
      for (const other of headers) other.removeAttribute("aria-sort");
      if (list.sortOrder) header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      updateLists();
    };
    header.replaceChildren(button, createElement("span", { class: "print-only" }, title));
  }
  list.section.querySelector(".more button").onclick = () => drawRows(list, (list.rowCount *= 3));
}

function preparePrint() {
  for (const list of lists) drawRows(list, MAX_PRINTED_ROWS);
  const [mainList, ...otherLists] = lists;
  const items = mainList.filteredItems.slice(0, MAX_PRINTED_ROWS);
  const assetIds = new Set(items.map(({ index }) => mainList.columns.asset_id?.[index]));
  const assets = otherLists.flatMap((list) => list.filteredItems.filter(({ label }) => assetIds.has(label)));
  drawPrintedMaps(lists, [...items, ...assets], describeFilters(filters.filter((select) => select.value)));
  for (const notes of document.querySelectorAll(".notes")) notes.open = true;
}

const lists = ["list", "assets"].filter((id) => id in data.lists).map(readList);
// Where the notes would fill the first screen, only their count shows until they are opened.
for (const notes of document.querySelectorAll(".notes")) notes.open = notes.offsetHeight < innerHeight / 4;
const map = createMap(lists, selectItem);
for (const list of lists) if (list.table) addListHandlers(list);
for (const select of filters) {
  const values = new Set(lists.flatMap(({ columns }) => columns[select.dataset.key] ?? []));
  values.delete(null);
  select.append(...[...values].sort(compareText).map((value) => new Option(value, value)));
  select.hidden = values.size < 2;
  select.onchange = updateLists;
}
document.getElementById("controls").hidden = false;
document.getElementById("outlines").onchange = (event) => document.body.classList.toggle("hide-outlines", !event.target.checked);
document.getElementById("print").onclick = () => print();
addEventListener("beforeprint", preparePrint);
addEventListener("afterprint", () => lists.forEach((list) => drawRows(list)));
updateLists();
