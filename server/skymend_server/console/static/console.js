// Entry point of the console: polls the server's state, renders the active view, and reports when it is stale.

import { fetchJson, h } from "/assets/served.js";
import { createActions } from "./actions.js";
import { renderActivity } from "./activity.js";
import { renderBatches } from "./batches.js";
import {
  $,
  SECONDS_FORMAT,
  createBadge,
  createEmptyState,
  formatDate,
  formatSentence,
  patchChildren,
} from "./components.js";
import { renderFleet } from "./fleet.js";
import { renderModels } from "./models.js";

const VIEW_RENDERERS = { fleet: renderFleet, batches: renderBatches, models: renderModels, activity: renderActivity };
const BUSY_POLL_INTERVAL_MS = 500;
const IDLE_POLL_INTERVAL_MS = 2000;
const SLOW_RESPONSE_MS = 6000;

const page = {
  /** The merged responses of /api/state, which remain displayed while the server is unreachable. */
  state: null,
  /** A one-line message while `state` is stale, and otherwise "". */
  lastError: "",
  /** Whether the console's own process, rather than the fleet server, is unreachable. */
  isConsoleDown: false,
  /** This tab's training request: the server's count of handled requests and its latest model version at the time. */
  trainingRequest: null,
  selectedVersion: 0,
  refreshState,
  renderPage,
};
let pollTimer;
let latestRequestId = 0;

const getActiveView = () => Object.keys(VIEW_RENDERERS).find((name) => location.hash === `#${name}`) ?? "fleet";

function renderPage() {
  const { state, lastError } = page;
  document.body.classList.toggle("stale", Boolean(lastError));
  for (const name in VIEW_RENDERERS) {
    $(`${name}-view`).hidden = !state || name !== getActiveView();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === getActiveView() ? "page" : null;
  }
  patchChildren(
    "connection",
    state && h("span", {}, state.address),
    lastError ? createBadge("bad", "No connection") : state && createBadge("good", "Live"),
  );
  $("error").hidden = !lastError;
  patchChildren(
    "error",
    h("b", {}, formatSentence(lastError.replace(/\.$/, ""))),
    state && ` This page was last updated on ${formatDate(state.now, SECONDS_FORMAT)}.`,
  );
  $("loading").hidden = Boolean(state);
  if (state) {
    VIEW_RENDERERS[getActiveView()](page);
  } else if (lastError) {
    const text = "This page updates by itself once the server answers. Invitations can be made without it.";
    const inviteButton = h("button", { "data-action": "invite" }, "Invite a drone");
    patchChildren(
      "loading",
      page.isConsoleDown
        ? createEmptyState("Nothing to show", "Run the console again.")
        : createEmptyState("Waiting for the server", text, inviteButton),
    );
  }
}

/** Fetch the state and schedule the next poll. With `reloadModels`, the cached model list is fetched again too. */
async function refreshState(reloadModels = Boolean(page.lastError)) {
  clearTimeout(pollTimer);
  const requestId = ++latestRequestId;
  const query = new URLSearchParams({
    edition: (!reloadModels && page.state?.edition) || "",
    view: getActiveView(),
  });
  const slowResponseTimer = setTimeout(() => {
    if (requestId !== latestRequestId || page.lastError) return;
    page.lastError = "the server is slow to answer";
    renderPage();
  }, SLOW_RESPONSE_MS);
  const response = await fetchJson(`/api/state?${query}`).catch((error) => ({
    down: error.message,
    isConsoleDown: true,
  }));
  clearTimeout(slowResponseTimer);
  if (requestId !== latestRequestId) return;
  Object.assign(page, { lastError: response.down ?? "", isConsoleDown: Boolean(response.isConsoleDown) });
  // A training request does not survive a restart of the server.
  if (response.down) page.trainingRequest = null;
  else page.state = { ...page.state, ...response };
  const { training } = response;
  const isBusy =
    training && (training.state === "training" || page.trainingRequest?.handledCount === training.requests);
  if (!document.hidden) pollTimer = setTimeout(refreshState, isBusy ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
  renderPage();
}

const actions = createActions(page);
document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-action]");
  if (target) actions[target.dataset.action](target.dataset.value);
});
document.addEventListener("visibilitychange", () => document.hidden || refreshState(true));
addEventListener("hashchange", () => {
  renderPage();
  refreshState(true);
});
$("filter").addEventListener("input", renderPage);
renderPage();
refreshState();
